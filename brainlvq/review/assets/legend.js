// The legend of the layer that the viewer shows.
import { legends } from "#data";
import { createElement, createSwatch, formatMillilitres, getElement } from "#dom";

const ANATOMICAL_LAYERS = ["structures", "parcels"];
const SIDE_PREFIX = /^(Left-|Right-|ctx-[lr]h-)/;

function createColourBar(entries) {
  const gradient = entries.map(({ colour }) => `rgb(${colour})`).join();
  const bar = createElement("i", { className: "colour-bar", style: `background: linear-gradient(90deg, ${gradient})` });
  return createElement("span", {}, `Cortical thickness ${entries[0].name}`, bar, entries.at(-1).name);
}

// Structures and parcels are too many to list, so only those in the slice are, once for both sides of one colour.
function selectVisibleEntries(legend, sliceLabels) {
  const labels = new Set(sliceLabels);
  const visible = Object.entries(legend).filter(([label, { opacity }]) => opacity && labels.has(Number(label)));
  const merged = visible.map(([, entry]) => ({ ...entry, name: entry.name.replace(SIDE_PREFIX, "") }));
  return [...new Map(merged.map((entry) => [entry.name, entry])).values()];
}

export function renderLegend({ study, view, layer, cursor, largeAxis }) {
  const entries = ANATOMICAL_LAYERS.includes(layer)
    ? selectVisibleEntries(legends[layer], view.layers[layer].getSlice(largeAxis, cursor[largeAxis]))
    : Object.values(legends[layer]);
  const createItem = ({ name, colour }) => {
    const volume = layer === "tissues" ? formatMillilitres(study[`${name}_ml`]) : "";
    return createElement("span", {}, createSwatch(colour), name, " ", createElement("b", {}, volume));
  };
  const items =
    layer === "thickness" ? [createColourBar(entries.filter((entry) => entry.is_on_bar))] : entries.map(createItem);
  getElement("legend").replaceChildren(...items);
}
