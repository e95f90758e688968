// The lists of lesions, tumour parts, changes, structures and parcels. Selecting a row moves the viewer to it.
import { LESION_LABEL, legends } from "#data";
import { createElement, createSwatch, formatMillilitres, getElement, setOptionalText, sum } from "#dom";
import { viewer } from "#viewer";

const LAYERS = ["lesions", "tumour", "change", "structures", "parcels"];
const SMALL_FINDING_ML = 2;
const SMALL_FINDING_ZOOM = 3;

let findings = []; // { layer, label, name, detail, volumeMl, centre (changes only), button }
let selectedFinding = null;

function listLabelFindings(view, layer) {
  return [...(view.layers[layer]?.voxelCounts.keys() ?? [])].map((label) => ({
    layer,
    label,
    name: view.getLabelName(layer, label),
    detail: view.details[layer]?.[label],
    volumeMl: view.getVolumeMl(layer, label),
  }));
}

// The change layer is labelled by kind, so a change is identified by its centre.
function listChangeFindings(view) {
  const labelsByKind = new Map(Object.entries(legends.change).map(([label, { name }]) => [name, Number(label)]));
  const rows = view.change?.rows.filter((row) => labelsByKind.has(row.kind)) ?? [];
  return rows.map((row) => ({
    layer: "change",
    label: labelsByKind.get(row.kind),
    name: `${row.change} ${row.kind}`,
    detail: row.location,
    volumeMl: row.volume_ml,
    centre: view.toVoxel([row.x_mm, row.y_mm, row.z_mm]),
  }));
}

function createRow(finding) {
  const { colour } = legends[finding.layer]?.[finding.label] ?? legends.tissues[LESION_LABEL];
  const text = createElement("span", {}, finding.name, " ", createElement("small", {}, finding.detail ?? ""));
  const content = [createSwatch(colour), text, formatMillilitres(finding.volumeMl)];
  finding.button = createElement("button", { onclick: () => selectFinding(finding) }, ...content);
  return createElement("li", {}, finding.button);
}

// A change count is shown only if lesion change was searched for and its files could be read.
function renderChangeSummary(change, view) {
  const isScriptMissing = view && change.script && !view.change;
  const error = isScriptMissing ? "its slices are missing from _review; run the batch again" : change.error;
  const section = getElement("found-change");
  const count = section.querySelector(".count");
  section.hidden = false;
  if (error) count.textContent = "error";
  else if (!change.has_lesions) count.textContent = "lesions not looked for";
  else if (!view) count.textContent = "";
  const heading = `Since ${change.earlier_study ?? "the earlier visit"}`;
  setOptionalText("change-error", error && `${heading}: ${error}.`);
  setOptionalText("change-summary", change.summary && `${heading}: ${change.summary}.`);
  getElement("change-warnings").replaceChildren(...change.warnings.map((text) => createElement("li", {}, text)));
  getElement("no-earlier-scan").hidden = !view?.change || Boolean(view.change.earlier);
}

// `view` is null until it has loaded.
export function renderFindings(study, view) {
  const listFindings = (layer) => (layer === "change" ? listChangeFindings(view) : listLabelFindings(view, layer));
  findings = view ? LAYERS.flatMap(listFindings) : [];
  selectedFinding = null;
  for (const layer of LAYERS) {
    const rows = findings.filter((finding) => finding.layer === layer).map(createRow);
    const section = getElement(`found-${layer}`);
    section.hidden = !rows.length;
    section.querySelector(".count").textContent = rows.length;
    section.querySelector("ol").replaceChildren(...rows);
    section.querySelector("ol").scrollTop = 0;
  }
  if (study?.change) renderChangeSummary(study.change, view);
  if (view) renderRejections(study);
}

export function renderRejections({ rejectedLesions, lesion_ml: lesionMl }) {
  const lesions = findings.filter((finding) => finding.layer === "lesions");
  for (const { label, button } of lesions) button.classList.toggle("rejected", rejectedLesions.has(label));
  const rejectedCount = lesions.filter(({ label }) => rejectedLesions.has(label)).length;
  const rejections = rejectedCount ? ` · ${rejectedCount} rejected` : "";
  const summary = `${lesions.length - rejectedCount} · ${formatMillilitres(lesionMl)}${rejections}`;
  getElement("found-lesions").querySelector(".count").textContent = summary;
  const selected = getSelectedLesion();
  getElement("reject").disabled = !selected;
  getElement("reject").firstChild.textContent = rejectedLesions.has(selected?.label) ? "Restore " : "Reject ";
}

export function getSelectedLesion() {
  return selectedFinding?.layer === "lesions" ? selectedFinding : null;
}

// The centroid of a curved region may lie outside it.
function findNearestVoxel(voxels, target) {
  const getDistance = ([x, y, z]) => Math.hypot(x - target[0], y - target[1], z - target[2]);
  return voxels.reduce((nearest, voxel) => (getDistance(voxel) < getDistance(nearest) ? voxel : nearest), voxels[0]);
}

function markSelected(finding) {
  selectedFinding?.button.removeAttribute("aria-current");
  selectedFinding = finding;
  if (finding) {
    finding.button.ariaCurrent = true;
    finding.button.scrollIntoView({ block: "nearest" });
  }
  renderRejections(viewer.study);
}

function selectFinding(finding) {
  const { layer, label, centre, volumeMl } = finding;
  const labels = viewer.view.layers[layer];
  const voxels = labels.findVoxels(label);
  const target = centre ?? [0, 1, 2].map((axis) => sum(voxels.map((voxel) => voxel[axis])) / voxels.length);
  const nearest = findNearestVoxel(voxels, target);
  markSelected(finding);
  viewer.highlight = centre && nearest ? labels.findComponent(nearest) : voxels;
  if (layer !== "lesions") viewer.selectLayer(layer);
  else viewer.selectLayer(viewer.layer === "change" ? "tissues" : viewer.preferredLayer);
  const zoom = volumeMl < SMALL_FINDING_ML ? Math.max(viewer.zoom, SMALL_FINDING_ZOOM) : 1;
  viewer.setZoom(zoom, nearest ?? target.map(Math.round));
  getElement("planes").scrollIntoView({ block: "nearest" }); // a narrow window stacks the panels
}

// Select the lesion that the user has clicked in a slice. A click elsewhere deselects a lesion, so that the reject
// key never acts on one that is out of view.
export function selectLesionAtCursor() {
  const labels = viewer.view?.layers.lesions;
  const label = labels?.getValue(viewer.cursor);
  const lesion = findings.find((finding) => finding.layer === "lesions" && finding.label === label);
  if (viewer.showsEarlier || viewer.layer === "change" || lesion === selectedFinding) return;
  if (!lesion && !getSelectedLesion()) return;
  markSelected(lesion ?? null);
  viewer.update({ highlight: lesion ? labels.findVoxels(label) : [] });
}

// Select the next (`step` 1) or previous (-1) finding of `layer`, wrapping around.
export function stepFinding(layer, step) {
  const candidates = findings.filter((finding) => finding.layer === layer);
  const index = candidates.indexOf(selectedFinding);
  if (candidates.length)
    selectFinding(candidates.at(index < 0 ? Math.min(step, 0) : (index + step) % candidates.length));
}
