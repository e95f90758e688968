// DOM and number formatting helpers.

export function getElement(id) {
  return document.getElementById(id);
}

// String children are inserted as text nodes, never parsed as HTML.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createChip(text, kind = "", title = "") {
  return createElement("span", { className: `chip ${kind}`, title }, text);
}

export function createSwatch(colour) {
  return createElement("i", { className: "swatch", style: `background: rgb(${colour})` });
}

// Show `text` in the element `id`, or hide the element if `text` is empty.
export function setOptionalText(id, text) {
  Object.assign(getElement(id), { textContent: text ?? "", hidden: !text });
}

// Show one paragraph for each string or node of `lines` in the notice bar.
export function showNotice(...lines) {
  getElement("notice-text").replaceChildren(...lines.map((line) => createElement("p", {}, line)));
  getElement("notice").hidden = false;
}

export function formatNumber(value, digits) {
  return value?.toFixed(digits) ?? "n/a";
}

export function formatMillilitres(value) {
  const digits = [0.1, 10, 100].filter((limit) => value < limit).length;
  return Number.isFinite(value) ? `${value.toFixed(value === 0 ? 0 : digits)} mL` : "n/a";
}

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function clamp(value, min, max) {
  return Math.max(min, Math.min(value, max));
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
