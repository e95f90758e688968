// Voxel arrays, decoded from the format of brainlvq/review/encoding.py. Axes run nearest to right, anterior, superior.
import { LESION_LABEL } from "#data";
import { sum } from "#dom";

const SAMPLE_STRIDE = 37;

function decodeBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Blob([bytes]);
}

function decodeDeflate(base64) {
  return new Response(decodeBase64(base64).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

class Volume {
  // `strides` defaults to C order.
  constructor(values, shape, strides = [shape[1] * shape[2], shape[2], 1]) {
    Object.assign(this, { values, shape, strides });
  }

  toIndex(voxel) {
    return voxel[0] * this.strides[0] + voxel[1] * this.strides[1] + voxel[2] * this.strides[2];
  }

  toVoxel(index) {
    return this.strides.map((stride, axis) => Math.floor(index / stride) % this.shape[axis]);
  }

  readIndex(index) {
    return this.values[index];
  }

  getValue(voxel) {
    return this.readIndex(this.toIndex(voxel));
  }

  // Return one slice in row-major order, with the first remaining axis along the rows.
  getSlice(axis, sliceIndex) {
    const [width, height] = this.shape.toSpliced(axis, 1);
    const [strideU, strideV] = this.strides.toSpliced(axis, 1);
    const offset = sliceIndex * this.strides[axis];
    const slice = new Uint16Array(width * height);
    for (let v = 0; v < height; v++) {
      for (let u = 0; u < width; u++) slice[v * width + u] = this.readIndex(offset + u * strideU + v * strideV);
    }
    return slice;
  }
}

class BitVolume extends Volume {
  readIndex(index) {
    return (this.values[index >> 3] >> (index & 7)) & 1;
  }
}

class LabelVolume extends Volume {
  #voxelCounts;

  // The voxel count of each non-zero label, in ascending order of label.
  get voxelCounts() {
    if (this.#voxelCounts) return this.#voxelCounts;
    const counts = new Uint32Array(1 << 16);
    const { values } = this;
    for (let index = 0; index < values.length; index++) if (values[index]) counts[values[index]]++;
    this.#voxelCounts = new Map(counts.entries().filter(([, count]) => count));
    return this.#voxelCounts;
  }

  // Return the coordinates of the voxels with `label`, or with any label if it is omitted.
  findVoxels(label) {
    const { values } = this;
    const voxels = [];
    for (let index = 0; index < values.length; index++) {
      if (label ? values[index] === label : values[index]) voxels.push(this.toVoxel(index));
    }
    return voxels;
  }

  // Return the voxels of the 26-connected component that contains `seed` and has its label.
  findComponent(seed) {
    const label = this.getValue(seed);
    const component = new Map([[this.toIndex(seed), seed]]);
    for (const [x, y, z] of component.values()) {
      for (let offset = 0; offset < 27; offset++) {
        const voxel = [x + (offset % 3) - 1, y + (Math.floor(offset / 3) % 3) - 1, z + Math.floor(offset / 9) - 1];
        const isInside = voxel.every((coordinate, axis) => coordinate >= 0 && coordinate < this.shape[axis]);
        if (isInside && this.getValue(voxel) === label) component.set(this.toIndex(voxel), voxel);
      }
    }
    return [...component.values()];
  }
}

export async function decodeLabels({ values, bytes }, shape) {
  const ArrayType = bytes === 2 ? Uint16Array : Uint8Array;
  return new LabelVolume(new ArrayType(await decodeDeflate(values)), shape);
}

// Return the grey levels, the mask of voxels that have data, and the grey level that is white by default.
export async function decodeScan({ jpegs, data, white }, shape) {
  const [nx, ny, nz] = shape;
  const grey = new Uint8Array(nx * ny * nz);
  let index = 0;
  for (const bitmap of await Promise.all(jpegs.map((jpeg) => createImageBitmap(decodeBase64(jpeg))))) {
    const { width, height } = bitmap;
    const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    context.drawImage(bitmap, 0, 0);
    const pixels = context.getImageData(0, 0, width, height).data;
    for (let offset = 0; offset < pixels.length; offset += 4) grey[index++] = pixels[offset];
    bitmap.close();
  }
  const hasData = new BitVolume(new Uint8Array(await decodeDeflate(data)), shape);
  return { grey: new Volume(grey, shape, [1, nx, nx * ny]), hasData, white };
}

// Return the mean and standard deviation of the scan's grey levels at `voxels`.
function computeMoments({ grey }, voxels) {
  const values = voxels.map((voxel) => grey.getValue(voxel));
  const mean = sum(values) / values.length;
  return [mean, Math.sqrt(sum(values.map((value) => (value - mean) ** 2)) / values.length)];
}

// Give `scan`, in place, the field of view of `target` and its grey level mean and variance in normal tissue.
// Each scan was windowed on its own quantiles, which a change in lesion load shifts.
export function matchScan(scan, target, tissues) {
  const bits = scan.hasData.values;
  for (let index = 0; index < bits.length; index++) bits[index] &= target.hasData.values[index];
  const voxels = [];
  for (let index = 0; index < tissues.values.length; index += SAMPLE_STRIDE) {
    const label = tissues.values[index];
    if (label && label !== LESION_LABEL && scan.hasData.readIndex(index)) voxels.push(tissues.toVoxel(index));
  }
  const [[mean, sd], [targetMean, targetSd]] = [scan, target].map((source) => computeMoments(source, voxels));
  if (!(sd > 0)) return;
  const lookup = Uint8ClampedArray.from({ length: 256 }, (_, value) => targetMean + ((value - mean) * targetSd) / sd);
  const { values } = scan.grey;
  for (let index = 0; index < values.length; index++) values[index] = lookup[values[index]];
}
