// Export and import of marks.tsv. It has one row for each study, and the full entries as JSON in all_marks.
import { studies } from "#data";
import {
  addEntry,
  createDecision,
  getLabelsHash,
  getMarks,
  isSameEntry,
  listLabelsHashes,
  summariseEntries,
} from "#marks";
import { formatTable, parseTable } from "#tsv";
import { loadView } from "#view";

const REQUIRED_COLUMNS = ["study", "mark", "note", "labels_sha256"];
const COLUMNS = [...REQUIRED_COLUMNS, "reviewer", "time", "rejected_lesions", "all_marks"];
const LESION_LIST = /^\s*(\d+(\.0)?\s*(\|\s*\d+\s*)*)?$/;

class RowError extends Error {}

// Return the fields of a row that are derived from its entries.
function formatSummary(entries, labels) {
  const { current, verdict, rejected } = summariseEntries(entries, labels);
  const nonEmpty = current.filter((entry) => entry.mark || entry.note || entry.decisions);
  const notes = nonEmpty.filter((entry) => entry.note);
  const times = nonEmpty.map((entry) => entry.time);
  return {
    mark: verdict,
    note: notes.map(({ reviewer, note }) => (nonEmpty.length > 1 ? `${reviewer}: ${note}` : note)).join(" | "),
    reviewer: nonEmpty.map((entry) => entry.reviewer).join(", "),
    time: times.toSorted().at(-1),
    rejected_lesions: [...rejected.keys()].join(" | "),
  };
}

export function formatMarksFile() {
  const rows = studies.map((study) => {
    const { entries } = getMarks(study);
    const labels = getLabelsHash(study);
    const json = entries.length ? JSON.stringify(entries) : "";
    return { study: study.study, labels_sha256: labels, ...formatSummary(entries, labels), all_marks: json };
  });
  return formatTable([COLUMNS, ...rows.map((row) => COLUMNS.map((column) => row[column]))]);
}

// A spreadsheet saves the name 007 as 7.
function findStudy(row) {
  const matchesUnpadded = (study) =>
    study.study.replace(/^0+/, "") === row.study && listLabelsHashes(study).includes(row.labels_sha256);
  return studies.find((study) => study.study === row.study) ?? studies.find(matchesUnpadded);
}

function isValidEntry(entry) {
  const hasStrings = ["labels", "reviewer", "mark", "note", "time"].every((key) => typeof entry[key] === "string");
  return hasStrings && Object.values(entry.decisions ?? {}).every(({ time }) => Date.parse(time));
}

function parseEntries(json) {
  try {
    return JSON.parse(json).filter(isValidEntry);
  } catch {
    return [];
  }
}

// Return the decisions that make `entries` agree with the row's rejected_lesions, or undefined if they agree already.
async function parseEditedDecisions(row, entries, study) {
  if (row.rejected_lesions === undefined) return;
  if (!LESION_LIST.test(row.rejected_lesions)) {
    throw new RowError(`rejected_lesions "${row.rejected_lesions}" is not a list such as 3 | 7`);
  }
  const listed = new Set(row.rejected_lesions.split("|").map(Number).filter(Boolean));
  const edited = listed.symmetricDifference(summariseEntries(entries, row.labels_sha256).rejected);
  if (!edited.size) return;
  const isCurrent = study?.view && row.labels_sha256 === study.labels_sha256;
  const view = isCurrent ? await loadView(study).catch(() => null) : null;
  const decisions = {};
  for (const lesion of edited) {
    const volumeMl = view?.getVolumeMl("lesions", lesion);
    if (volumeMl === 0) throw new RowError(`the study has no lesion ${lesion}`);
    decisions[lesion] = createDecision(entries, listed.has(lesion), volumeMl, 1); // a re-import is then a duplicate
  }
  return decisions;
}

// Return the row's entries. Fields that disagree with all_marks were edited in a spreadsheet, or written by 0.1.0,
// and become one more entry.
async function parseRow(row, study, fileName) {
  const entries = parseEntries(row.all_marks);
  const summary = formatSummary(entries, row.labels_sha256);
  const normalisedMark = row.mark.trim().toLowerCase();
  const mark = normalisedMark === summary.mark ? "" : normalisedMark;
  const note = [summary.note.trim(), ""].includes(row.note.trim()) ? "" : row.note;
  const decisions = await parseEditedDecisions(row, entries, study);
  if (mark || note || decisions) {
    const author = entries.length ? "" : row.reviewer;
    const time = (author && new Date(row.time).toJSON()) || "";
    entries.push({ labels: row.labels_sha256, reviewer: author || fileName, mark, note, time, decisions });
  }
  const invalid = entries.find((entry) => !["pass", "fail", ""].includes(entry.mark));
  if (entries.length && !study) throw new RowError("no study on this page has that name");
  if (invalid) throw new RowError(`the mark "${invalid.mark}" is neither pass nor fail`);
  return entries;
}

function importEntries(study, entries, result) {
  const previous = getMarks(study).current;
  for (const entry of entries) {
    const isNew = addEntry(study, entry);
    if (!(entry.mark || entry.note || entry.decisions)) continue;
    result[isNew ? "addedCount" : "duplicateCount"]++;
    if (isNew && entry.labels !== getLabelsHash(study)) result.outdated.add(study.study);
  }
  const { current, verdict } = getMarks(study);
  if (verdict === "conflict") result.conflicting.add(study.study);
  if (previous.some((entry) => !current.some((other) => isSameEntry(entry, other)))) result.superseded.add(study.study);
}

function formatImportResult({ addedCount, duplicateCount, conflicting, outdated, superseded, errors }) {
  const formatNames = (heading, names) => (names.size ? [`${heading}: ${[...names].join(", ")}.`] : []);
  return [
    `Marks imported: ${addedCount}.${duplicateCount ? ` Already here: ${duplicateCount}.` : ""}`,
    ...formatNames("Reviewers disagree, and every mark is kept", conflicting),
    ...formatNames("Made on other labels, so kept as earlier marks that do not count", outdated),
    ...formatNames("A later mark by the same reviewer now counts, and the older one is kept", superseded),
    ...errors,
  ];
}

// Add the file's marks to the stored ones, and return the lines of the notice to show.
export async function importMarksFile(text, fileName) {
  const [header, ...lines] = parseTable(text);
  const columns = header.map((name) => name.trim().toLowerCase());
  const missingColumns = REQUIRED_COLUMNS.filter((name) => !columns.includes(name));
  if (missingColumns.length) return [`Nothing was imported: ${fileName} has no column ${missingColumns.join(" or ")}.`];
  const [conflicting, outdated, superseded] = [new Set(), new Set(), new Set()];
  const result = { addedCount: 0, duplicateCount: 0, conflicting, outdated, superseded, errors: [] };
  for (const [lineIndex, fields] of lines.entries()) {
    const row = Object.fromEntries(columns.map((name, index) => [name, fields[index] ?? ""]));
    const study = findStudy(row);
    try {
      const entries = await parseRow(row, study, fileName);
      if (entries.length) importEntries(study, entries, result);
    } catch (error) {
      if (!(error instanceof RowError)) throw error;
      result.errors.push(`Left out row ${lineIndex + 2}, ${row.study}: ${error.message}.`);
    }
  }
  return formatImportResult(result);
}
