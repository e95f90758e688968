// The table of studies: rows, sort order, filter and selection. Its state survives a reload.
import { measures, studies } from "#data";
import { createChip, createElement, formatCount, formatNumber, getElement, sum } from "#dom";
import { getLabelsHash, getMarks } from "#marks";
import { sessionStore } from "#storage";

const STATE_KEY = `brainlvq-list:${location.pathname}`;
const VERDICT_TEXTS = { pass: "✓ pass", fail: "✗ fail", conflict: "≠ conflict" };
const FILTERS = {
  all: () => true,
  unmarked: (study) => !study.mark,
  "not mine": (study) => !study.hasOwnMark,
  flagged: (study) => study.cause || study.status === "partial" || Object.keys(study.flags).length,
  warned: (study) => listWarnings(study).length,
  noted: (study) => study.hasNote,
  rejected: (study) => study.rejectedLesions.size,
  pass: (study) => study.mark === "pass",
  fail: (study) => study.mark === "fail",
  conflict: (study) => study.mark === "conflict",
};
const collator = new Intl.Collator(undefined, { numeric: true });

function listWarnings({ warnings, change }) {
  return [...warnings, ...(change?.warnings ?? []), ...(change?.error ? [change.error] : [])];
}

export function createStatusChips({ status, edited }) {
  const kinds = new Set([status, edited ? "edited" : "done"]);
  kinds.delete("done");
  return [...kinds].map((kind) => createChip(kind, kind));
}

// Copy the state of the study's marks onto it, and subtract the rejected lesions from its load and count.
function applyMarks(study, { entries, own, verdict, rejected }) {
  study.unreviewed ??= { lesionMl: study.lesion_ml, lesionCount: study.lesion_count };
  const { lesionMl, lesionCount } = study.unreviewed;
  const rejectedMl = sum([...rejected.values()].filter(Number.isFinite));
  study.lesion_count = lesionCount && Math.max(lesionCount - rejected.size, 0);
  study.lesion_ml = lesionMl && (study.lesion_count === 0 ? 0 : Math.max(lesionMl - rejectedMl, 0));
  study.rejectedLesions = rejected;
  study.mark = verdict || null;
  study.hasOwnMark = Boolean(own?.mark);
  study.hasNote = entries.some((entry) => entry.note);
}

function createCells(study, { entries, verdict, rejected }) {
  const warnings = listWarnings(study);
  const chips = createStatusChips(study);
  if (warnings.length) chips.push(createChip(formatCount(warnings.length, "warning"), "", warnings.join("\n")));
  if (rejected.size) chips.push(createChip(`${rejected.size} rejected`, "edited"));
  const reasonClass = Object.keys(study.flags).length ? "flag" : "";
  const reason = createElement("small", { className: reasonClass, title: study.reason }, study.reason);
  const notes = entries.map((entry) => entry.note).filter(Boolean);
  const hasEarlierMark = entries.some((entry) => entry.mark && entry.labels !== getLabelsHash(study));
  const markText = VERDICT_TEXTS[verdict] ?? (hasEarlierMark ? "earlier" : "");
  const noteHint = createElement("small", { title: notes.join("\n") }, notes.length ? "note" : "");
  const name = createElement("b", {}, study.study);
  return [
    createElement("td", {}, study.review_rank),
    createElement("th", { scope: "row", className: "text" }, name, " ", ...chips, reason),
    createElement("td", { className: `text mark ${verdict}` }, markText, noteHint),
    ...measures.map(({ key, digits }) => {
      const className = key in study.flags ? "measure flag" : "measure";
      return createElement("td", { className }, formatNumber(study[key], digits));
    }),
  ];
}

export const list = {
  state: { studyName: null, search: "", filter: "all", sortKey: "review_rank", sortSign: 1, layout: "narrow" },
  rows: new Map(),
  sortedStudies: [],
  selectedStudy: null,

  initialise(onSelect) {
    this.onSelect = onSelect;
    for (const study of studies) {
      this.rows.set(study, createElement("tr", { onclick: () => this.selectStudy(study) }));
      this.refreshRow(study);
    }
    Object.assign(this.state, sessionStore.get(STATE_KEY));
    this.sortRows();
    this.updateState({});
    for (const heading of document.querySelectorAll("thead th"))
      heading.onclick = () => this.sortBy(heading.dataset.key);
    getElement("search").oninput = ({ target }) => this.updateState({ search: target.value });
    getElement("filter").onchange = ({ target }) => this.updateState({ filter: target.value });
    getElement("fold").onclick = () => this.toggleLayout("folded");
    getElement("widen").onclick = () => this.toggleLayout("wide");
    getElement("previous").onclick = () => this.stepStudy(-1);
    getElement("next").onclick = () => this.stepStudy(1);
  },

  refreshRow(study) {
    const marks = getMarks(study);
    applyMarks(study, marks);
    this.rows.get(study).replaceChildren(...createCells(study, marks));
  },

  matchesFilter(study) {
    const { filter, search } = this.state;
    return FILTERS[filter](study) && study.study.toLowerCase().includes(search.trim().toLowerCase());
  },

  // The controls are written from the state and never read back, so a browser's form restoration cannot desync them.
  updateState(fields) {
    const { search, filter, layout, studyName } = Object.assign(this.state, fields);
    if (getElement("search").value !== search) getElement("search").value = search;
    getElement("filter").value = filter;
    document.body.dataset.list = layout;
    getElement("fold").ariaExpanded = layout !== "folded";
    getElement("widen").ariaPressed = layout === "wide";
    sessionStore.set(STATE_KEY, this.state);
    if ("layout" in fields) return;
    const matching = this.sortedStudies.filter((study) => this.matchesFilter(study));
    this.selectStudy(matching.find((study) => study.study === studyName) ?? matching[0] ?? null);
  },

  // The selected study stays visible even after a mark has excluded it from the filter.
  applyFilter() {
    for (const [study, row] of this.rows) row.hidden = !(this.matchesFilter(study) || study === this.selectedStudy);
    const visibleCount = [...this.rows.values()].filter((row) => !row.hidden).length;
    const markedCount = studies.filter((study) => study.mark).length;
    const visibleText = visibleCount < studies.length ? ` · ${visibleCount} shown` : "";
    getElement("no-match").hidden = visibleCount > 0;
    getElement("progress").textContent = `· ${markedCount} marked${visibleText}`;
  },

  selectStudy(study) {
    const hasChanged = study !== this.selectedStudy || !study;
    this.rows.get(this.selectedStudy)?.removeAttribute("aria-current");
    this.selectedStudy = study;
    this.state.studyName = study?.study ?? this.state.studyName;
    sessionStore.set(STATE_KEY, this.state);
    this.applyFilter();
    this.rows.get(study)?.setAttribute("aria-current", true);
    this.rows.get(study)?.scrollIntoView({ block: "nearest" });
    if (hasChanged) this.onSelect(study);
  },

  // Select `study`, and clear the filter if it would hide it.
  revealStudy(study) {
    this.updateState({ studyName: study.study, ...(!this.matchesFilter(study) && { search: "", filter: "all" }) });
  },

  findAdjacentStudy(step) {
    const ordered = step > 0 ? this.sortedStudies : this.sortedStudies.toReversed();
    return ordered.slice(ordered.indexOf(this.selectedStudy) + 1).find((study) => this.matchesFilter(study));
  },

  stepStudy(step) {
    this.selectStudy(this.findAdjacentStudy(step) ?? this.selectedStudy);
  },

  sortBy(sortKey) {
    const initialSign = measures.find(({ key }) => key === sortKey)?.sorts_descending ? -1 : 1;
    const sortSign = sortKey === this.state.sortKey ? -this.state.sortSign : initialSign;
    sessionStore.set(STATE_KEY, Object.assign(this.state, { sortKey, sortSign }));
    this.sortRows();
    document.querySelector("#list .scroller").scrollTop = 0;
  },

  // Missing values sort last in either direction.
  sortRows() {
    const { sortKey, sortSign } = this.state;
    const direction = sortSign > 0 ? "ascending" : "descending";
    for (const heading of document.querySelectorAll("thead th")) {
      heading.ariaSort = heading.dataset.key === sortKey ? direction : null;
    }
    this.sortedStudies = studies.toSorted(({ [sortKey]: a }, { [sortKey]: b }) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sortSign * (typeof a === "string" ? collator.compare(a, b) : a - b);
    });
    document.querySelector("tbody").replaceChildren(...this.sortedStudies.map((study) => this.rows.get(study)));
  },

  toggleLayout(layout) {
    this.updateState({ layout: this.state.layout === layout ? "narrow" : layout });
  },
};
