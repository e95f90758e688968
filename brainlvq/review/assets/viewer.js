// Three planes linked by one cursor, and the controls for what they show.
import { clamp, createElement, getElement, setOptionalText } from "#dom";
import { renderLegend } from "#legend";
import { Pane } from "#pane";
import { isViewCached, loadView } from "#view";

const MAX_ZOOM = 16;
const LOAD_DEBOUNCE_MS = 50; // a held arrow key skips studies without loading them
const SELECTABLE_LAYERS = ["tissues", "structures", "parcels", "thickness", "tumour", "change"];
const MISSING_VIEW_MESSAGE = "The slices are missing: reload, and keep _review beside this page.";

export const viewer = {
  panes: [...document.querySelectorAll("#planes figure")].map((figure) => new Pane(figure)),
  study: null,
  view: null,
  // These persist from study to study.
  largeAxis: 2,
  preferredContrast: null,
  preferredLayer: "tissues",
  showsOverlay: true,
  isFilled: true,

  // Resolve to the study's view once it is drawn, or to null if it is missing or another study was opened meanwhile.
  async showStudy(study) {
    Object.assign(this, { study, view: null, scan: null });
    getElement("viewer").hidden = !study?.view;
    for (const id of ["readout", "legend"]) getElement(id).textContent = "";
    setOptionalText("visit-label", "");
    for (const pane of this.panes) pane.clear();
    if (!study?.view) return null;
    if (!isViewCached(study)) await new Promise((resolve) => setTimeout(resolve, LOAD_DEBOUNCE_MS));
    const view = this.study === study && (await this.preloadStudy(study));
    if (this.study !== study) return null;
    if (view) await this.openView(view);
    else for (const pane of this.panes) pane.clear(MISSING_VIEW_MESSAGE);
    return this.view === view ? view : null;
  },

  async preloadStudy(study) {
    try {
      const view = await loadView(study);
      await view.loadScan(view.resolveContrast(this.preferredContrast));
      return view;
    } catch {
      return null;
    }
  },

  openView(view) {
    Object.assign(this, { view, cursor: view.start, zoom: 1, windows: {}, highlight: [], showsEarlier: false });
    if (view.shape.includes(1)) this.largeAxis = view.shape.indexOf(1);
    const lesionVoxels = view.layers.lesions?.findVoxels() ?? [];
    for (const pane of this.panes) pane.open(view, lesionVoxels);
    const createButtons = (names, onclick) => names.map((value) => createElement("button", { value, onclick }, value));
    const contrastButtons = createButtons(view.contrasts, ({ target }) => this.selectContrast(target.value));
    getElement("contrasts").replaceChildren(...contrastButtons);
    getElement("layers").replaceChildren(...createButtons(this.layers, ({ target }) => this.selectLayer(target.value)));
    getElement("earlier").hidden = !view.change?.earlier;
    return this.updateScan();
  },

  get layers() {
    return SELECTABLE_LAYERS.filter((name) => this.view.layers[name]);
  },

  // The other layers describe the later visit, so they are not drawn over the earlier one.
  get layer() {
    if (this.showsEarlier) return "change";
    return this.view.layers[this.preferredLayer] ? this.preferredLayer : "tissues";
  },

  get contrast() {
    return this.showsEarlier ? this.view.change.earlier.contrast : this.view.resolveContrast(this.preferredContrast);
  },

  // Apply `fields`, decode the scan that they select, and draw it unless the selection has changed meanwhile.
  async updateScan(fields) {
    if (!this.view) return;
    const { view, contrast, showsEarlier } = Object.assign(this, fields);
    const scan = await (showsEarlier ? view.loadEarlierScan() : view.loadScan(contrast));
    if (this.view !== view || this.contrast !== contrast || this.showsEarlier !== showsEarlier) return;
    this.windows[contrast] ??= { level: scan.white / 2, width: scan.white };
    this.update({ scan, window: this.windows[contrast] });
  },

  selectContrast(preferredContrast) {
    this.updateScan({ preferredContrast, showsEarlier: false });
  },

  selectLayer(preferredLayer) {
    this.updateScan({
      preferredLayer,
      showsOverlay: true,
      showsEarlier: this.showsEarlier && preferredLayer === "change",
    });
  },

  selectNextContrast() {
    if (this.view) this.selectContrast(getNextItem(this.view.contrasts, this.contrast));
  },

  selectNextLayer() {
    if (this.view) this.selectLayer(getNextItem(this.layers, this.layer));
  },

  // Both visits are shown with the same contrast, window and overlay, so that only the anatomy differs.
  toggleVisit() {
    const preferredContrast = this.view?.change?.earlier?.contrast;
    if (preferredContrast)
      this.updateScan({ preferredContrast, preferredLayer: "change", showsEarlier: !this.showsEarlier });
  },

  update(fields) {
    Object.assign(this, fields);
    this.draw();
  },

  // The panes re-centre on the cursor, except the one of `fixedAxis`, in which it was moved.
  moveCursor(voxel, fixedAxis) {
    if (!this.view) return;
    this.cursor = voxel.map((coordinate, axis) => clamp(coordinate, 0, this.view.shape[axis] - 1));
    for (const pane of this.panes) if (pane.axis !== fixedAxis) pane.centreOn(this.cursor);
    this.draw();
  },

  stepSlice(step, axis = this.largeAxis) {
    if (this.view) this.moveCursor(this.cursor.with(axis, this.cursor[axis] + step), axis);
  },

  setZoom(zoom, voxel = this.cursor) {
    this.zoom = clamp(zoom, 1, MAX_ZOOM);
    this.moveCursor(voxel);
  },

  setWindow(level, width) {
    if (!this.scan) return;
    Object.assign(this.window, { level: clamp(level, 0, 255), width: clamp(width, 8, 400) });
    this.draw();
  },

  resetDisplay() {
    this.updateScan({ windows: {}, zoom: 1 });
  },

  draw() {
    if (!this.scan) return;
    const state = { ...this, opacity: getElement("opacity").value / 100, rejectedLesions: this.study.rejectedLesions };
    for (const pane of this.panes) pane.figure.classList.toggle("large", pane.axis === this.largeAxis);
    this.renderControls();
    this.renderReadout(this.cursor);
    renderLegend(state);
    for (const pane of this.panes) pane.draw(state);
  },

  renderControls() {
    for (const button of getElement("contrasts").children) button.ariaPressed = button.value === this.contrast;
    for (const button of getElement("layers").children) button.ariaPressed = button.value === this.layer;
    getElement("overlay").ariaPressed = this.showsOverlay;
    getElement("fill").ariaPressed = this.isFilled;
    getElement("earlier").ariaPressed = this.showsEarlier;
    getElement("zoom").value = Math.log2(this.zoom);
    for (const key of ["level", "width"]) getElement(key).value = this.window[key];
    const { study, change } = this.study;
    const visit = this.showsEarlier ? `Earlier visit: ${change.earlier_study}` : `Later visit: ${study}`;
    setOptionalText("visit-label", this.layer === "change" ? visit : "");
    getElement("visit-label").classList.toggle("earlier", this.showsEarlier);
  },

  renderReadout(voxel) {
    const { view } = this;
    const layers = this.showsEarlier ? ["change"] : Object.keys(view.layers);
    const labels = layers.map((layer) => [layer, view.layers[layer].getValue(voxel)]).filter(([, label]) => label);
    const names = labels.map(([layer, label]) => view.getLabelName(layer, label)).filter((name) => name !== "lesion");
    const fields = names.length ? [...new Set(names)] : ["no label"];
    if (!this.scan.hasData.getValue(voxel)) fields.push(`no ${this.contrast} ${names.length ? "data" : "shown"} here`);
    getElement("readout").textContent = [...fields, `${view.toWorld(voxel).map(Math.round).join(", ")} mm`].join(" · ");
  },
};

function getNextItem(items, item) {
  return items[(items.indexOf(item) + 1) % items.length];
}
