// A study's scans, label layers and grid, loaded from its scripts in _review.
import { legends } from "#data";
import { createElement } from "#dom";
import { decodeLabels, decodeScan, matchScan } from "#volume";

const MAX_CACHED_VIEWS = 3;
const cachedViews = new Map(); // least recently used first

// Stored view scripts call this global with their content.
globalThis.deliver = (content) => document.currentScript.resolve(content);

// A truncated script fires `load` without calling `deliver`.
function loadScript(src) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const script = createElement("script", { src, resolve, onload: reject, onerror: reject });
  document.head.append(script);
  return promise.finally(() => script.remove());
}

class View {
  #decodedScans = {};
  #earlierScan;

  // `change` is the content of the change script, if there is one.
  constructor(content, layers, change) {
    const { shape, affine, start, scans, details, sides_known: areSidesKnown } = content;
    Object.assign(this, { shape, affine, start, scans, details, areSidesKnown, layers, change });
    this.contrasts = Object.keys(scans);
    this.voxelToWorld = new DOMMatrix([0, 1, 2, 3].flatMap((column) => affine.map((row) => row[column])));
    const [[a, b, c], [d, e, f], [g, h, i]] = affine;
    this.voxelMl = Math.abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)) / 1000;
  }

  // Return `preferred` if the study has it, else the contrast that shows its findings.
  resolveContrast(preferred) {
    const hasLesions = this.layers.lesions || this.layers.change;
    return [preferred, hasLesions && "FLAIR"].find((name) => this.scans[name]) ?? this.contrasts[0];
  }

  loadScan(contrast) {
    this.#decodedScans[contrast] ??= decodeScan(this.scans[contrast], this.shape);
    return this.#decodedScans[contrast];
  }

  loadEarlierScan() {
    this.#earlierScan ??= this.#decodeEarlierScan();
    return this.#earlierScan;
  }

  async #decodeEarlierScan() {
    const { contrast, scan } = this.change.earlier;
    const earlier = await decodeScan(scan, this.shape);
    if (this.scans[contrast]) matchScan(earlier, await this.loadScan(contrast), this.layers.tissues);
    return earlier;
  }

  toWorld(voxel) {
    const { x, y, z } = this.voxelToWorld.transformPoint(new DOMPoint(...voxel));
    return [x, y, z];
  }

  toVoxel(world) {
    const { x, y, z } = this.voxelToWorld.inverse().transformPoint(new DOMPoint(...world));
    return [x, y, z];
  }

  getVolumeMl(layer, label) {
    return (this.layers[layer]?.voxelCounts.get(label) ?? 0) * this.voxelMl;
  }

  getLabelName(layer, label) {
    return layer === "lesions" ? `lesion ${label}` : (legends[layer][label]?.name ?? `label ${label}`);
  }
}

async function readView({ folder, view, change }) {
  const [content, changeContent] = await Promise.all([
    loadScript(`${folder}/${view}`),
    change?.script ? loadScript(`${folder}/${change.script}`).catch(() => null) : null,
  ]);
  const layers = {};
  for (const [name, encoded] of Object.entries({ ...content.layers, change: changeContent?.labels })) {
    if (encoded) layers[name] = await decodeLabels(encoded, content.shape);
  }
  return new View(content, layers, changeContent);
}

export function isViewCached(study) {
  return cachedViews.has(study);
}

export function loadView(study) {
  const view = cachedViews.get(study) ?? readView(study);
  cachedViews.delete(study);
  cachedViews.set(study, view);
  if (cachedViews.size > MAX_CACHED_VIEWS) cachedViews.delete(cachedViews.keys().next().value);
  return view;
}
