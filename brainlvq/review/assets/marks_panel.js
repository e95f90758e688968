// The controls that pass, fail and annotate the selected study, and the list of other reviewers' marks.
import { studies } from "#data";
import { createChip, createElement, formatCount, getElement, showNotice } from "#dom";
import { getSelectedLesion, renderRejections } from "#findings";
import { list } from "#list";
import {
  getLabelsHash,
  getMarks,
  getReviewerName,
  isOverruled,
  mergeDecisions,
  overruleOpposingMarks,
  renameReviewer,
  switchReviewer,
  toggleRejection,
  updateOwnEntry,
} from "#marks";
import { formatMarksFile, importMarksFile } from "#marks_file";
import { renderStrips } from "#plots";
import { decodeText } from "#tsv";
import { viewer } from "#viewer";

const PASS_DELAY_MS = 300; // an earlier key press was meant for the previous study
let passTimer;

export function disablePass() {
  clearTimeout(passTimer);
  getElement("pass").disabled = true;
}

// Call this once the slices are drawn, so that no study is passed unseen.
export function enablePassAfterDelay() {
  clearTimeout(passTimer);
  passTimer = setTimeout(() => getElement("pass").removeAttribute("disabled"), PASS_DELAY_MS);
}

function getEntryStatus(entry, current) {
  if (entry.labels !== getLabelsHash(list.selectedStudy)) return "earlier labels";
  if (!current.includes(entry)) return "replaced";
  return isOverruled(entry, current) ? "overruled" : "";
}

function createEntryItem(entry, current) {
  const { reviewer, mark, note, time } = entry;
  const status = getEntryStatus(entry, current);
  const timeText = time ? new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }) : "";
  const rejected = [...mergeDecisions([entry]).keys()];
  return createElement(
    "li",
    { className: status ? "inactive" : "" },
    status ? createChip(status, "edited") : "",
    createElement("b", {}, `${reviewer}: ${mark || "no mark"}`),
    " ",
    createElement("small", {}, timeText),
    createElement("p", {}, note),
    rejected.length ? createElement("p", {}, `Rejected lesions: ${rejected.join(", ")}`) : "",
  );
}

function renderNote(text) {
  const note = getElement("note");
  if (note.value.trim() !== text.trim()) note.value = text;
  note.style.height = "auto";
  note.style.height = `${note.scrollHeight + 4}px`;
}

export function renderMarksPanel() {
  getElement("reviewer").value = getReviewerName();
  if (!list.selectedStudy) return;
  const { entries, current, own, verdict } = getMarks(list.selectedStudy);
  for (const mark of ["pass", "fail"]) getElement(mark).ariaPressed = own?.mark === mark;
  getElement("unmark").disabled = !own?.mark;
  getElement("conflict").hidden = verdict !== "conflict";
  getElement("decide").hidden = !own?.mark;
  const nonEmpty = entries.filter((entry) => entry.mark || entry.note || mergeDecisions([entry]).size);
  const listed = nonEmpty.filter((entry) => entry !== own || current.length > 1);
  getElement("other-marks").replaceChildren(...listed.map((entry) => createEntryItem(entry, current)));
  renderNote(own?.note ?? "");
}

// Redraw everything that depends on the marks of `changedStudies`.
function refreshMarks(changedStudies = studies) {
  const getRejections = () => JSON.stringify(changedStudies.map((study) => [...study.rejectedLesions.keys()]));
  const previousRejections = getRejections();
  for (const study of changedStudies) list.refreshRow(study);
  list.applyFilter();
  renderMarksPanel();
  if (getRejections() === previousRejections) return;
  renderStrips();
  if (viewer.view) renderRejections(viewer.study);
  viewer.draw();
}

// Call `edit` with the selected study, and redraw.
function editMarks(edit) {
  getElement("switch-reviewer")?.remove(); // it would reassign this edit as well
  edit(list.selectedStudy);
  refreshMarks([list.selectedStudy]);
}

// Set the user's mark, and return whether that was allowed. A fail focuses the note, which usually follows.
export function setMark(mark) {
  if (!list.selectedStudy || (mark === "pass" && getElement("pass").disabled)) return false;
  const isChanged = mark !== (getMarks(list.selectedStudy).own?.mark ?? "");
  if (isChanged) editMarks((study) => updateOwnEntry(study, { mark, overrules: undefined }));
  if (mark === "fail") getElement("note").focus();
  return true;
}

export function toggleSelectedLesion() {
  const lesion = getSelectedLesion();
  if (lesion) editMarks((study) => toggleRejection(study, lesion.label, Number(lesion.volumeMl.toFixed(6))));
  else if (viewer.view) showNotice("Select a lesion to reject it: click it, or press L.");
}

// A new name is a correction by default. On a shared computer the notice's button makes it another reviewer.
function changeReviewerName(name) {
  const previousName = getReviewerName();
  const renamedCount = renameReviewer(name);
  refreshMarks();
  if (!previousName || !renamedCount) return;
  const onclick = () => {
    switchReviewer(previousName);
    showNotice(`Those marks belong to ${previousName} again.`);
    refreshMarks();
  };
  const button = createElement("button", { id: "switch-reviewer", onclick }, `I am not ${previousName}`);
  showNotice(createElement("span", {}, `Your name was changed on ${formatCount(renamedCount, "mark")}. `, button));
}

function exportMarks() {
  const href = URL.createObjectURL(new Blob([formatMarksFile()], { type: "text/tab-separated-values" }));
  createElement("a", { href, download: "marks.tsv" }).click();
}

async function importMarks(input) {
  const [file] = input.files;
  const lines = await importMarksFile(decodeText(new Uint8Array(await file.arrayBuffer())), file.name);
  input.value = "";
  refreshMarks();
  showNotice(...lines);
}

// The Pass and Fail buttons are idempotent and stay on the study, so a second click is harmless.
export function bindMarksPanel() {
  for (const mark of ["pass", "fail"]) getElement(mark).onclick = () => setMark(mark);
  getElement("unmark").onclick = () => setMark("");
  getElement("reject").onclick = toggleSelectedLesion;
  getElement("decide").onclick = () => editMarks(overruleOpposingMarks);
  getElement("note").oninput = ({ target }) =>
    editMarks((study) => updateOwnEntry(study, { note: target.value.trim() && target.value }));
  getElement("reviewer").onchange = ({ target }) => changeReviewerName(target.value.trim());
  getElement("export").onclick = exportMarks;
  getElement("import").onclick = () => getElement("import-file").click();
  getElement("import-file").onchange = ({ target }) => importMarks(target);
  // Another tab may have changed the marks.
  addEventListener("storage", () => refreshMarks());
  addEventListener("pageshow", ({ persisted }) => persisted && refreshMarks());
}
