// Reviewers' marks in localStorage. A reviewer edits only their own entries, and an import only appends.
//
// An entry is also the format of the all_marks column of marks.tsv:
//   labels       SHA-256 of the reviewed labels, or "" for a failed study. An entry counts for those labels only.
//   reviewer     the display name
//   reviewer_id  identifies the reviewer across a change of name (optional)
//   mark, note   "pass", "fail" or ""; free text
//   time         ISO time of the last edit, or "" if unknown
//   mark_time    ISO time at which `mark` was last set (optional, defaults to `time`)
//   overrules    the `getMarkId` of each opposing mark that this one overrides (optional)
//   decisions    by lesion number, { rejected, volume_ml, time } (optional)
import { showNotice } from "#dom";
import { localStore } from "#storage";

const MARKS_PREFIX = "brainlvq-marks";
const NAME_KEY = "brainlvq-reviewer";
const ID_KEY = "brainlvq-unnamed";

export function getReviewerName() {
  return localStore.get(NAME_KEY) ?? "";
}

function createReviewerId() {
  localStore.set(ID_KEY, `reviewer ${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`);
  return localStore.get(ID_KEY);
}

// Return the identity fields of the user's entries. The ID serves as the name until the user enters one.
function getIdentity() {
  const id = localStore.get(ID_KEY) ?? createReviewerId();
  return { reviewer: getReviewerName() || id, reviewer_id: id };
}

function isSameReviewer(a, b) {
  return a.reviewer === b.reviewer || (a.reviewer_id ?? a.reviewer) === (b.reviewer_id ?? b.reviewer);
}

// The name is ignored, because an entry may have been exported before its reviewer was renamed.
export function isSameEntry(a, b) {
  const hasSameDecisions = JSON.stringify(a.decisions) === JSON.stringify(b.decisions);
  return hasSameDecisions && ["labels", "mark", "note", "time"].every((key) => a[key] === b[key]);
}

export function getLabelsHash(study) {
  return study.labels_sha256 ?? "";
}

export function listLabelsHashes(study) {
  return [...new Set([getLabelsHash(study), ...study.earlier_labels, ""])];
}

// Chromium shares one storage among all file: pages, so the study's name alone would mix cohorts. A failed study has
// no labels hash. It is stored under both its input's and the page's location, so that either may move.
function listStorageKeys(study, labels) {
  const scopes = labels ? [labels] : [study.source_id, location.pathname];
  return scopes.map((scope) => `${MARKS_PREFIX}:${scope}:${study.study}`);
}

function readEntries(study, labels) {
  const entries = listStorageKeys(study, labels).flatMap((key) => localStore.get(key) ?? []);
  return entries.filter((entry, index) => entries.findIndex((other) => isSameEntry(entry, other)) === index);
}

function writeEntries(study, labels, entries) {
  for (const key of listStorageKeys(study, labels)) {
    if (!localStore.set(key, entries)) {
      showNotice("This browser does not store marks. Export them before you close the page.");
    }
  }
}

// Rewrite the study's marks of 0.1.0 and 0.2.0, and those from before a move, under the current storage keys.
export function upgradeStoredMarks(study) {
  for (const labels of listLabelsHashes(study)) {
    const entries = readEntries(study, labels);
    const legacy = localStore.get(`brainlvq:${labels || location.pathname}:${study.study}`);
    if (legacy && !entries.length) {
      writeEntries(study, labels, [{ labels, ...getIdentity(), mark: legacy.mark, note: legacy.note, time: "" }]);
    } else if (entries.length && !labels) {
      writeEntries(study, labels, entries);
    }
  }
}

// An override names the marks that it covers, so a mark that is set or changed later reopens the conflict.
function getMarkId(entry) {
  return `${entry.mark} ${entry.mark_time ?? entry.time}`;
}

export function isOverruled(entry, current) {
  return current.some((other) => other.overrules?.includes?.(getMarkId(entry)));
}

// Return "pass", "fail", "conflict" or "". A study without labels cannot pass.
function computeVerdict(current) {
  const marked = current.filter(({ mark, labels }) => mark === "fail" || (mark === "pass" && labels));
  const verdicts = new Set(marked.filter((entry) => !isOverruled(entry, marked)).map((entry) => entry.mark));
  if (!marked.length) return "";
  return verdicts.size === 1 ? [...verdicts][0] : "conflict";
}

// Return the rejected lesions' volumes in mL by lesion number. The latest decision on a lesion wins.
export function mergeDecisions(entries) {
  const decisions = entries.flatMap((entry) => Object.entries(entry.decisions ?? {}));
  const latest = Object.fromEntries(decisions.toSorted(([, a], [, b]) => (a.time > b.time) - (a.time < b.time)));
  const rejections = Object.entries(latest).filter(([, decision]) => decision.rejected);
  return new Map(rejections.map(([lesion, decision]) => [Number(lesion), decision.volume_ml]));
}

// Return each reviewer's latest entry on `labels`, with the verdict and the rejections that result.
export function summariseEntries(entries, labels) {
  const matching = entries.filter((entry) => entry.labels === labels);
  const current = matching.filter(
    (entry) => !matching.some((other) => isSameReviewer(other, entry) && other.time > entry.time),
  );
  return { current, verdict: computeVerdict(current), rejected: mergeDecisions(matching) };
}

export function getMarks(study) {
  const entries = listLabelsHashes(study).flatMap((labels) => readEntries(study, labels));
  const summary = summariseEntries(entries, getLabelsHash(study));
  return { entries, ...summary, own: summary.current.find((entry) => isSameReviewer(entry, getIdentity())) };
}

// Merge `fields` into the user's entry on the study's current labels.
export function updateOwnEntry(study, fields) {
  const labels = getLabelsHash(study);
  const { own } = getMarks(study);
  const time = new Date().toISOString();
  const markTime = "mark" in fields || !own ? time : (own.mark_time ?? own.time);
  const others = readEntries(study, labels).filter((entry) => !(own && isSameEntry(entry, own)));
  const updated = { labels, mark: "", note: "", ...own, ...getIdentity(), ...fields, time, mark_time: markTime };
  writeEntries(study, labels, [...others, updated]);
}

export function overruleOpposingMarks(study) {
  const { current, own } = getMarks(study);
  const opposing = current.filter(({ mark }) => mark && mark !== own.mark);
  updateOwnEntry(study, { mark: own.mark, overrules: opposing.map(getMarkId) });
}

// Return a decision that is later than all in `entries`, even if another reviewer's clock runs ahead.
export function createDecision(entries, rejected, volumeMl, minTimeMs = Date.now()) {
  const times = entries.flatMap((entry) =>
    Object.values(entry.decisions ?? {}).map((decision) => Date.parse(decision.time)),
  );
  const time = new Date(Math.max(minTimeMs, ...times.map((previous) => previous + 1))).toISOString();
  return { rejected, volume_ml: volumeMl, time };
}

// Reject the lesion numbered `lesion`, or restore it if it is rejected.
export function toggleRejection(study, lesion, volumeMl) {
  const { entries, own, rejected } = getMarks(study);
  const decision = createDecision(entries, !rejected.has(lesion), volumeMl);
  updateOwnEntry(study, { decisions: { ...own?.decisions, [lesion]: decision } });
}

// Append an imported entry, and return whether it was new.
export function addEntry(study, entry) {
  if (getMarks(study).entries.some((existing) => isSameEntry(existing, entry))) return false;
  const labels = getLabelsHash(study);
  writeEntries(study, labels, [...readEntries(study, labels), entry]);
  return true;
}

// Set the user's name, and rewrite the entries that satisfy `isOwn` in every batch. Return how many were rewritten.
function renameEntries(name, isOwn) {
  localStore.set(NAME_KEY, name);
  const renamed = new Set();
  for (const key of localStore.keys().filter((candidate) => candidate.startsWith(`${MARKS_PREFIX}:`))) {
    const entries = localStore.get(key) ?? [];
    const ownEntries = entries.filter(isOwn);
    for (const entry of ownEntries) renamed.add(JSON.stringify(Object.assign(entry, getIdentity())));
    if (ownEntries.length) localStore.set(key, entries);
  }
  return renamed.size;
}

// Change the user's name on all of their entries, and return the number of those.
export function renameReviewer(name) {
  const { reviewer, reviewer_id: id } = getIdentity();
  return renameEntries(name, (entry) =>
    entry.reviewer_id ? entry.reviewer_id === id : [reviewer, id].includes(entry.reviewer),
  );
}

// Undo `renameReviewer`: the entries return to `previousName`, and the new name becomes a separate reviewer.
export function switchReviewer(previousName) {
  const { reviewer_id: id } = getIdentity();
  const name = getReviewerName();
  renameEntries(previousName, (entry) => entry.reviewer_id === id);
  localStore.set(NAME_KEY, name);
  createReviewerId();
}
