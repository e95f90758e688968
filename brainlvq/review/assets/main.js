// Entry point: opens the selected study and connects the page's parts.
import { studies } from "#data";
import { createChip, createElement, getElement, setOptionalText } from "#dom";
import { renderFindings, selectLesionAtCursor } from "#findings";
import { bindKeyboard } from "#keyboard";
import { createStatusChips, list } from "#list";
import { getReviewerName, renameReviewer, upgradeStoredMarks } from "#marks";
import { bindMarksPanel, disablePass, enablePassAfterDelay, renderMarksPanel } from "#marks_panel";
import { bindScatterPlot, highlightSelectedStudy, renderStrips } from "#plots";
import { bindViewerControls } from "#pointer";
import { viewer } from "#viewer";

function renderStudyFacts(study) {
  const flagChips = Object.values(study.flags).map((text) => createChip(text));
  const links = Object.entries(study.links).map(([name, href]) => createElement("a", { href }, name));
  getElement("name").textContent = study.study;
  getElement("chips").replaceChildren(...createStatusChips(study), ...flagChips);
  getElement("warnings").replaceChildren(...study.warnings.map((warning) => createElement("li", {}, warning)));
  getElement("links").replaceChildren(...links);
  setOptionalText("cause", study.cause);
  setOptionalText("reason", study.cause ? "" : `Rank ${study.review_rank} of ${studies.length}: ${study.reason}.`);
  setOptionalText("scans", study.cause ? "" : `${study.contrasts} · voxels of ${study.voxel_size_mm} mm`);
  highlightSelectedStudy();
}

// Show the contact sheets of a 0.1.0 study that has no view yet, and return whether there are any.
function renderContactSheets(study) {
  const scanFiles = study?.view ? [] : (study?.sheets ?? []).filter((name) => name.endsWith(".jpg"));
  const createImage = (name) => createElement("img", { src: `${study.folder}/${name}`, alt: name });
  const sheets = scanFiles.flatMap((name) => [
    createElement("h3", {}, name.replace(".jpg", "")),
    createElement("div", {}, createImage(name), createImage("tissues.png")),
  ]);
  getElement("sheets").hidden = !sheets.length;
  getElement("sheet-pictures").replaceChildren(...sheets);
  return sheets.length > 0;
}

async function openStudy(study) {
  for (const id of ["study", "facts"]) getElement(id).hidden = !study;
  disablePass();
  renderMarksPanel();
  renderFindings(study, null);
  if (study) renderStudyFacts(study);
  if (renderContactSheets(study)) enablePassAfterDelay();
  const view = await viewer.showStudy(study);
  if (!view) return;
  renderFindings(study, view);
  enablePassAfterDelay();
  const nextStudy = list.findAdjacentStudy(1);
  if (nextStudy?.view) viewer.preloadStudy(nextStudy);
}

async function copyMethods() {
  const paragraphs = getElement("paragraphs");
  getSelection().selectAllChildren(paragraphs);
  try {
    await navigator.clipboard.writeText([...paragraphs.children].map(({ textContent }) => textContent).join("\n\n"));
    setOptionalText("copied", "Copied.");
  } catch {
    setOptionalText("copied", "The browser denied access to the clipboard. The text is selected: press Ctrl+C.");
  }
}

for (const name of ["methods", "keys"]) getElement(`show-${name}`).onclick = () => getElement(name).showModal();
getElement("copy").onclick = copyMethods;
getElement("methods").onclose = () => setOptionalText("copied", "");
getElement("dismiss").onclick = () => getElement("notice").setAttribute("hidden", "");
bindKeyboard();
bindViewerControls(selectLesionAtCursor);
bindMarksPanel();
bindScatterPlot();
for (const study of studies) upgradeStoredMarks(study);
renameReviewer(getReviewerName()); // adds reviewer_id to the entries of 0.2.0
list.initialise(openStudy);
renderStrips();
