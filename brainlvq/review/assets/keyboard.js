// Keyboard shortcuts, and the focus rules that keep typed text from running as shortcuts.
import { getElement } from "#dom";
import { stepFinding } from "#findings";
import { list } from "#list";
import { setMark, toggleSelectedLesion } from "#marks_panel";
import { viewer } from "#viewer";

const STUDY_STEPS = { ArrowDown: 1, ArrowUp: -1 };
const NON_REPEATING_KEYS = ["p", "f", "x", "n", "/"];
const SHORTCUTS = {
  arrowdown: () => list.stepStudy(1),
  arrowup: () => list.stepStudy(-1),
  j: () => list.stepStudy(1),
  k: () => list.stepStudy(-1),
  arrowright: () => viewer.stepSlice(1),
  arrowleft: () => viewer.stepSlice(-1),
  1: () => viewer.update({ largeAxis: 2 }),
  2: () => viewer.update({ largeAxis: 1 }),
  3: () => viewer.update({ largeAxis: 0 }),
  "+": () => viewer.setZoom(viewer.zoom * Math.SQRT2),
  "=": () => viewer.setZoom(viewer.zoom * Math.SQRT2),
  "-": () => viewer.setZoom(viewer.zoom / Math.SQRT2),
  0: () => viewer.resetDisplay(),
  l: ({ shiftKey }) => stepFinding("lesions", shiftKey ? -1 : 1),
  d: ({ shiftKey }) => stepFinding("change", shiftKey ? -1 : 1),
  x: toggleSelectedLesion,
  e: () => viewer.toggleVisit(),
  c: () => viewer.selectNextContrast(),
  v: () => viewer.selectNextLayer(),
  o: () => getElement(getElement("sheets").hidden ? "overlay" : "sheet-overlay").click(),
  t: () => getElement("fill").click(),
  s: () => list.toggleLayout("folded"),
  p: () => setMark("pass") && list.stepStudy(1),
  f: () => setMark("fail"),
  u: () => setMark(""),
  n: () => getElement("note").focus(),
  "/": focusSearch,
  "?": () => getElement("keys").showModal(),
};

let heldShortcutKey = null;

function focusSearch() {
  if (list.state.layout === "folded") list.toggleLayout("folded");
  getElement("search").focus();
}

// Enter and Escape leave a field. In an empty note the vertical arrows still change the study.
function handleFieldKey(event) {
  const { target, key, shiftKey } = event;
  const studyStep = target.id === "note" && !target.value && STUDY_STEPS[key];
  if (key !== "Escape" && (key !== "Enter" || shiftKey) && !studyStep) return;
  event.preventDefault();
  if (key === "Escape" && target.id === "search") list.updateState({ search: "" });
  target.blur();
  if (studyStep) list.stepStudy(studyStep);
}

function handleKey(event) {
  const { target, ctrlKey, metaKey, altKey, isComposing } = event;
  const key = event.key?.toLowerCase();
  if (ctrlKey || metaKey || altKey || isComposing || document.querySelector("dialog[open]")) return;
  // Auto-repeat must neither mark unseen studies nor type the shortcut into the field that it focused.
  if (event.repeat && key === heldShortcutKey) return event.preventDefault();
  heldShortcutKey = null;
  if (target.matches("#note, #search, #reviewer, select")) return handleFieldKey(event);
  if (!Object.hasOwn(SHORTCUTS, key) || (target.matches("input:focus-visible") && key.startsWith("arrow"))) return;
  event.preventDefault();
  if (NON_REPEATING_KEYS.includes(key)) heldShortcutKey = key;
  SHORTCUTS[key](event);
}

// A choice by mouse returns the keys to the shortcuts. A choice by typing keeps the focus until Enter or Escape.
function bindFilterFocus(select) {
  let lastInputType = null;
  for (const type of ["keydown", "pointerdown", "blur"]) {
    select.addEventListener(type, () => {
      lastInputType = type;
    });
  }
  select.addEventListener("change", () => lastInputType === "keydown" || select.blur());
}

export function bindKeyboard() {
  addEventListener("keydown", handleKey);
  bindFilterFocus(getElement("filter"));
}
