// One orthogonal plane at true aspect ratio, in radiological convention: right, or anterior, is on the left.
import { LESION_LABEL, legends } from "#data";
import { clamp, createElement, sum } from "#dom";
import { renderLabels, renderScan, traceOutlines } from "#rendering";

const PLANES = ["sagittal", "coronal", "axial"];
const SCALE_BAR_LENGTHS_MM = [50, 20, 10, 5, 2, 1];
const ALWAYS_OUTLINED_LAYERS = ["tumour", "change"];
const CURSOR_STYLE = { colour: "#6cb6ff88", width: 1 };
const REJECTED_STYLE = { colour: "#8b95a3", width: 1 };
const HIGHLIGHT_STYLE = { colour: "#9b4dff", width: 6 }; // a hue that no lesion, tumour or change label has

export class Pane {
  centre = null; // the point of the slice at the canvas's centre when zoomed, in voxels

  constructor(figure) {
    this.figure = figure;
    this.axis = PLANES.indexOf(figure.dataset.plane);
    this.canvas = figure.querySelector("canvas");
    this.slider = figure.querySelector("input");
    this.caption = figure.querySelector("figcaption");
    this.scaleBar = figure.querySelector(".scale-bar");
    this.ticks = figure.querySelector(".ticks");
  }

  project(triple) {
    return triple.toSpliced(this.axis, 1);
  }

  // The slider gets a tick at each slice that contains one of `lesionVoxels`.
  open(view, lesionVoxels) {
    Object.assign(this, { view, size: this.project(view.shape), centre: null });
    const lastSlice = view.shape[this.axis] - 1;
    this.slider.max = lastSlice;
    for (const [index, side] of this.figure.querySelectorAll(".side").entries()) {
      side.textContent = (this.axis ? "RL" : "AP")[index] + (view.areSidesKnown ? "" : "?");
    }
    const slices = new Set(lesionVoxels.map((voxel) => voxel[this.axis]));
    const createTick = (slice) => createElement("i", { style: `left: ${(100 * slice) / (lastSlice || 1)}%` });
    this.ticks.style.color = `rgb(${legends.tissues[LESION_LABEL].colour})`;
    this.ticks.replaceChildren(...slices.values().map(createTick));
  }

  clear(caption = "") {
    this.#resetCanvas();
    this.caption.textContent = caption;
    this.scaleBar.hidden = true;
    this.ticks.replaceChildren();
  }

  // Convert a position on the canvas from CSS pixels to the slice's voxel coordinates.
  toSlicePoint(left, top) {
    const point = new DOMPoint(left * devicePixelRatio, top * devicePixelRatio);
    const { x, y } = this.transform.inverse().transformPoint(point);
    return [x, y];
  }

  // Return the voxel under a pointer event, or null outside the slice.
  findVoxel({ offsetX, offsetY }, cursor) {
    const point = this.toSlicePoint(offsetX, offsetY).map(Math.floor);
    const isInside = point.every((coordinate, axis) => coordinate >= 0 && coordinate < this.size[axis]);
    return isInside ? point.toSpliced(this.axis, 0, cursor[this.axis]) : null;
  }

  centreOn(voxel) {
    this.centre = this.project(voxel).map((coordinate) => coordinate + 0.5);
  }

  pan(deltaX, deltaY) {
    this.centre = this.toSlicePoint(this.canvas.clientWidth / 2 - deltaX, this.canvas.clientHeight / 2 - deltaY);
  }

  // The caption gives the cursor's world coordinate, since an oblique slice has no single one.
  draw(state) {
    const { view, axis, size } = this;
    const { scan, cursor } = state;
    const slice = cursor[axis];
    const context = this.#resetCanvas();
    const position = `${"xyz"[axis]} ${Math.round(view.toWorld(cursor)[axis])} mm`;
    this.slider.value = slice;
    this.caption.textContent = `${PLANES[axis]} ${slice + 1}/${view.shape[axis]} · ${position}`;
    if (!this.canvas.width || !this.canvas.height) return;
    this.#updateTransform(state.zoom);
    context.setTransform(this.transform);
    const [grey, hasData] = [scan.grey, scan.hasData].map((volume) => volume.getSlice(axis, slice));
    context.drawImage(renderScan(size, grey, hasData, state.window), 0, 0);
    if (!state.showsOverlay) return;
    this.#drawOverlay(context, state, slice);
    this.#drawCursor(context, cursor);
  }

  // Clear the canvas, give it one pixel for each device pixel, and return its context.
  #resetCanvas() {
    this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
    this.canvas.height = this.canvas.clientHeight * devicePixelRatio;
    return this.canvas.getContext("2d");
  }

  // Compute the matrix from voxel coordinates to canvas pixels, which preserves a sheared grid's shear.
  #updateTransform(zoom) {
    const [stepU, stepV] = this.project([0, 1, 2]).map((axis) => this.view.affine.slice(0, 3).map((row) => row[axis]));
    const voxelWidth = Math.hypot(...stepU);
    const shear = sum(stepU.map((step, axis) => step * stepV[axis])) / voxelWidth;
    const voxelHeight = Math.sqrt(Math.hypot(...stepV) ** 2 - shear ** 2);
    const [columns, rows] = this.size;
    const { width, height } = this.canvas;
    const pixelsPerMm =
      zoom * Math.min(width / (voxelWidth * columns + Math.abs(shear) * rows), height / (voxelHeight * rows));
    const [u, v] = this.size.map((length, axis) => {
      const maxOffset = (length / 2) * Math.min(1, 2 * (1 - 1 / zoom)); // zooming out converges on the centre
      return clamp(this.centre?.[axis] ?? length / 2, length / 2 - maxOffset, length / 2 + maxOffset);
    });
    const linear = [voxelWidth, 0, shear, voxelHeight].map((step) => -pixelsPerMm * step);
    this.transform = new DOMMatrix([...linear, width / 2, height / 2]).translate(-u, -v);
    const barMm = SCALE_BAR_LENGTHS_MM.find((length) => length * pixelsPerMm <= width / 4) ?? 1;
    Object.assign(this.scaleBar, { hidden: false, textContent: `${barMm} mm` });
    this.scaleBar.style.width = `${(barMm * pixelsPerMm) / devicePixelRatio}px`;
  }

  // Lesions are outlined but never filled, so that their signal stays visible.
  #drawOverlay(context, { layer, isFilled, opacity, highlight, rejectedLesions }, slice) {
    const { layers } = this.view;
    const labels = layers[layer].getSlice(this.axis, slice);
    const { [LESION_LABEL]: lesionEntry, ...tissueLegend } = legends.tissues;
    const legend = layer === "tissues" ? tissueLegend : legends[layer];
    Object.assign(context, { imageSmoothingEnabled: false, globalAlpha: opacity });
    const fillsLayer = layer === "thickness" || (isFilled && layer !== "change");
    if (fillsLayer) context.drawImage(renderLabels(this.size, labels, legend), 0, 0);
    context.globalAlpha = 1;
    context.resetTransform();
    this.#drawHighlight(context, highlight, slice);
    const isFindingLayer = ALWAYS_OUTLINED_LAYERS.includes(layer);
    for (const [label, path] of !fillsLayer || isFindingLayer ? traceOutlines(this.size, labels) : []) {
      if (!legend[label]?.opacity) continue;
      this.#strokePath(context, path, { colour: `rgb(${legend[label].colour})`, width: isFindingLayer ? 1.5 : 1 });
    }
    if (!layers.lesions || layer === "change") return;
    const lesionStyle = { colour: `rgb(${lesionEntry.colour})`, width: 1.5 };
    for (const [lesion, path] of traceOutlines(this.size, layers.lesions.getSlice(this.axis, slice))) {
      this.#strokePath(context, path, rejectedLesions.has(lesion) ? REJECTED_STYLE : lesionStyle);
    }
  }

  // The halo is clipped to the outside of the finding, so that it hides none of it.
  #drawHighlight(context, voxels, slice) {
    const mask = new Uint8Array(this.size[0] * this.size[1]);
    const exterior = new Path2D();
    exterior.rect(0, 0, ...this.size);
    for (const voxel of voxels) {
      if (voxel[this.axis] !== slice) continue;
      const [u, v] = this.project(voxel);
      mask[v * this.size[0] + u] = 1;
      exterior.rect(u, v, 1, 1);
    }
    if (!mask.includes(1)) return;
    context.save();
    context.clip(this.#transformPath(exterior), "evenodd");
    this.#strokePath(context, traceOutlines(this.size, mask).get(1), HIGHLIGHT_STYLE);
    context.restore();
  }

  // The lines stop short of the cursor, so that they do not cover a small lesion.
  #drawCursor(context, cursor) {
    const centre = this.project(cursor).map((coordinate) => coordinate + 0.5);
    const path = new Path2D();
    for (const [axis, length] of this.size.entries()) {
      for (const direction of [-1, 1]) {
        path.moveTo(...centre.with(axis, clamp(centre[axis] + (direction * length) / 16, 0, length)));
        path.lineTo(...centre.with(axis, direction < 0 ? 0 : length));
      }
    }
    this.#strokePath(context, path, CURSOR_STYLE);
  }

  #transformPath(path) {
    const transformed = new Path2D();
    transformed.addPath(path, this.transform);
    return transformed;
  }

  #strokePath(context, path, { colour, width }) {
    Object.assign(context, { strokeStyle: colour, lineWidth: width * devicePixelRatio, lineCap: "square" });
    context.stroke(this.#transformPath(path));
  }
}
