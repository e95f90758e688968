// Cohort plots in SVG: a strip for each measure, and a scatter plot against a covariate. A dot opens its study.
import { covariates, measures, regions, studies } from "#data";
import { createElement, formatNumber, getElement } from "#dom";
import { list } from "#list";

const GOLDEN_RATIO = (Math.sqrt(5) - 1) / 2;
const DOT_RADIUS = studies.length > 150 ? 2 : 3.5;
const STRIP_WIDTH = 260;
const SCATTER_AREA = { left: 64, right: 680, top: 12, bottom: 370 };
const MAX_CATEGORY_LABELS = 12;

// The scatter plot's variables: by title, a function of the study and its index.
const measureGetters = measures.map(({ title, key }) => [title, (study) => study[key]]);
const createGetters = (columns) =>
  Object.entries(columns).map(([title, values]) => [title, (_, index) => values[index]]);
const xVariables = new Map([...createGetters(covariates), ...measureGetters]);
const yVariables = new Map([...measureGetters, ...createGetters(regions)]);
let dots = []; // [study, circle] of the strips
let strips = []; // [measure, the element that shows the selected study's value]

function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createDot(study, cx, cy, description, isFlagged = false) {
  const title = createSvg("title", {}, `${study.study}: ${description}`);
  const dot = createSvg("circle", { cx, cy, r: DOT_RADIUS, class: isFlagged ? "flag" : "" }, title);
  dot.classList.toggle("selected", study === list.selectedStudy);
  dot.onclick = () => {
    getElement("scatter").close();
    list.revealStudy(study);
  };
  return dot;
}

// Return a low-discrepancy offset in [-0.5, 0.5), which spreads dots of equal value evenly.
function getJitter(index) {
  return ((0.5 + index * GOLDEN_RATIO) % 1) - 0.5;
}

function createScale(min, max, start, end) {
  return (value) => start + (end - start) * (max > min ? (value - min) / (max - min) : 0.5);
}

function createStrip(measure) {
  const { key, title, digits, description } = measure;
  const members = studies.filter((study) => study[key] !== null);
  const values = members.map((study) => study[key]).toSorted((a, b) => a - b);
  const median = (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2;
  const toX = createScale(values[0], values.at(-1), 8, STRIP_WIDTH - 8);
  const circles = members.map((study, index) => {
    const text = formatNumber(study[key], digits);
    const dot = createDot(study, toX(study[key]), 18 + 22 * getJitter(index), text, key in study.flags);
    dots.push([study, dot]);
    return dot;
  });
  const plot = createSvg(
    "svg",
    { viewBox: `0 0 ${STRIP_WIDTH} 48`, role: "img", "aria-label": `${title}: median ${formatNumber(median, digits)}` },
    createSvg("path", { d: `M${toX(median)} 2v32`, class: "median" }),
    createSvg("text", { y: 45 }, formatNumber(values[0], digits)),
    createSvg("text", { x: STRIP_WIDTH, y: 45, "text-anchor": "end" }, formatNumber(values.at(-1), digits)),
    ...circles,
  );
  const valueElement = createElement("b");
  strips.push([measure, valueElement]);
  const caption = createElement("p", { className: "small" }, description);
  return createElement("div", { className: "plot" }, valueElement, title, plot, caption);
}

export function renderStrips() {
  [dots, strips] = [[], []];
  const available = measures.filter(({ key }) => studies.some((study) => study[key] !== null));
  getElement("plots").replaceChildren(...available.map(createStrip));
  highlightSelectedStudy();
}

export function highlightSelectedStudy() {
  const selected = list.selectedStudy;
  for (const [study, dot] of dots) dot.classList.toggle("selected", study === selected);
  for (const [{ key, digits }, element] of strips) element.textContent = formatNumber(selected?.[key], digits);
}

// Return `scale(value, index)`, and the ticks as [position, text] at multiples of 1, 2 or 5 times a power of ten.
function createNumericAxis(values, start, end) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const minStep = (max - min || Math.abs(max) || 1) / 6;
  const steps = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(minStep)));
  const step = steps.find((candidate) => candidate >= minStep);
  const [first, last] = [Math.floor(min / step), Math.ceil(max / step)];
  const scale = createScale(first * step, last * step, start, end);
  const tickValues = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
  return { scale, ticks: tickValues.map((value) => [scale(value), Number(value.toPrecision(10))]) };
}

function createCategoricalAxis(values, start, end) {
  const categories = [...new Set(values)].toSorted(new Intl.Collator(undefined, { numeric: true }).compare);
  const toPosition = createScale(-0.5, categories.length - 0.5, start, end);
  const labelStep = Math.ceil(categories.length / MAX_CATEGORY_LABELS);
  return {
    scale: (value, index) => toPosition(categories.indexOf(value) + 0.4 * getJitter(index)),
    ticks: categories.map((name, index) => [toPosition(index), name]).filter((_, index) => index % labelStep === 0),
  };
}

function createScatterContent(points, xTitle, yTitle) {
  const { left, right, top, bottom } = SCATTER_AREA;
  const [xValues, yValues] = [points.map(({ x }) => x), points.map(({ y }) => y)];
  const xAxis = (xValues.every(Number.isFinite) ? createNumericAxis : createCategoricalAxis)(xValues, left, right);
  const yAxis = createNumericAxis(yValues, bottom, top);
  const createLabel = (text, x, y, anchor = "middle") => createSvg("text", { x, y, "text-anchor": anchor }, text);
  const gridLines = [
    ...xAxis.ticks.map(([x]) => `M${x} ${top}V${bottom}`),
    ...yAxis.ticks.map(([y]) => `M${left} ${y}H${right}`),
  ];
  return [
    createSvg("path", { d: gridLines.join(""), class: "grid" }),
    ...xAxis.ticks.map(([x, text]) => createLabel(text, x, bottom + 18)),
    ...yAxis.ticks.map(([y, text]) => createLabel(text, left - 8, y + 4, "end")),
    createLabel(xTitle, (left + right) / 2, bottom + 38),
    createSvg("g", { transform: "rotate(-90)" }, createLabel(yTitle, -(top + bottom) / 2, 12)),
    ...points.map(({ study, x, y }, index) =>
      createDot(study, xAxis.scale(x, index), yAxis.scale(y), `${x}, ${Number(y.toPrecision(4))}`),
    ),
  ];
}

function renderScatterPlot() {
  const [xTitle, yTitle] = [getElement("scatter-x").value, getElement("scatter-y").value];
  const [getX, getY] = [xVariables.get(xTitle), yVariables.get(yTitle)];
  const points = studies
    .map((study, index) => ({ study, x: getX(study, index), y: getY(study, index) }))
    .filter(({ x, y }) => x !== null && y !== null);
  getElement("scatter-plot").replaceChildren(...(points.length ? createScatterContent(points, xTitle, yTitle) : []));
  getElement("scatter-count").textContent = `${points.length} of ${studies.length} studies have both values.`;
}

export function bindScatterPlot() {
  const createOptions = (titles) => [...titles].map((title) => createElement("option", { value: title }, title));
  getElement("scatter-x").append(...createOptions(xVariables.keys()));
  getElement("scatter-y").append(...createOptions(yVariables.keys()));
  getElement("scatter-y").value = measures.find(({ key }) => key === "GM_ml").title;
  getElement("scatter").onchange = renderScatterPlot;
  getElement("show-scatter").onclick = () => {
    renderScatterPlot();
    getElement("scatter").showModal();
  };
}
