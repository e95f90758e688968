// Slices as bitmaps and outline paths, in the slice's voxel coordinates. `size` is [width, height].
import { clamp } from "#dom";

const OPAQUE_BLACK = 0xff000000;

// `getPixel` returns the colour at a row-major index as 0xAABBGGRR.
function renderBitmap([width, height], getPixel) {
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let index = 0; index < pixels.length; index++) pixels[index] = getPixel(index);
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Voxels without data are black under any window.
export function renderScan(size, grey, hasData, { level, width }) {
  const applyWindow = (value) => clamp(Math.round(255 * (0.5 + (value - level) / width)), 0, 255);
  const palette = Uint32Array.from({ length: 256 }, (_, value) => OPAQUE_BLACK + applyWindow(value) * 0x010101);
  return renderBitmap(size, (index) => (hasData[index] ? palette[grey[index]] : OPAQUE_BLACK));
}

export function renderLabels(size, labels, legend) {
  const palette = new Uint32Array(1 << 16);
  for (const [label, { colour, opacity }] of Object.entries(legend)) {
    palette[label] = (opacity << 24) | (colour[2] << 16) | (colour[1] << 8) | colour[0];
  }
  return renderBitmap(size, (index) => palette[labels[index]]);
}

// Return a Map from each non-zero label to the Path2D of its boundary, in ascending order of label.
export function traceOutlines([width, height], labels) {
  const paths = [];
  const getLabel = (u, v) => (u >= 0 && v >= 0 && u < width && v < height ? labels[v * width + u] : 0);
  const addEdge = (label, u, v, stepU, stepV) => {
    if (!label) return;
    paths[label] ??= new Path2D();
    paths[label].moveTo(u, v);
    paths[label].lineTo(u + stepU, v + stepV);
  };
  for (let v = 0; v <= height; v++) {
    for (let u = 0; u <= width; u++) {
      const [label, left, above] = [getLabel(u, v), getLabel(u - 1, v), getLabel(u, v - 1)];
      if (label !== left) for (const side of [label, left]) addEdge(side, u, v, 0, 1);
      if (label !== above) for (const side of [label, above]) addEdge(side, u, v, 1, 0);
    }
  }
  return new Map(Object.entries(paths).map(([label, path]) => [Number(label), path]));
}
