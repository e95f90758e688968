// Mouse, touch and slider input of the viewer.
import { clamp, getElement } from "#dom";
import { viewer } from "#viewer";

const WHEEL_DELTA_PER_SLICE = 30; // a touchpad sends many smaller deltas
const [RIGHT_BUTTON, MIDDLE_BUTTON] = [2, 4];

function requireScan(handler) {
  return (event) => {
    if (viewer.scan) handler(event);
  };
}

function bindPointer(pane, onCursorPlaced) {
  const { canvas, axis } = pane;
  let previousEvent = null;
  let cursorBeforePress = null;
  let cursorBeforeFirstClick = null;

  const pointAtVoxel = (event) => {
    const voxel = pane.findVoxel(event, viewer.cursor);
    if (voxel && previousEvent) viewer.moveCursor(voxel, axis);
    else if (voxel) viewer.renderReadout(voxel);
  };
  const handleDrag = (event) => {
    const [deltaX, deltaY] = [event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY];
    previousEvent = event;
    if (event.buttons & RIGHT_BUTTON) {
      viewer.setWindow(viewer.window.level + deltaY / 2, viewer.window.width + deltaX);
    } else if (event.buttons & MIDDLE_BUTTON || event.shiftKey) {
      pane.pan(deltaX, deltaY);
      viewer.draw();
    } else {
      pointAtVoxel(event);
    }
  };
  const endDrag = () => {
    previousEvent = null;
  };

  canvas.onpointerdown = requireScan((event) => {
    canvas.setPointerCapture(event.pointerId);
    previousEvent = event;
    cursorBeforePress = viewer.cursor;
    if (event.button === 0 && !event.shiftKey) pointAtVoxel(event);
  });
  canvas.onpointermove = requireScan((event) => (previousEvent ? handleDrag(event) : pointAtVoxel(event)));
  canvas.onpointerup = endDrag;
  canvas.onpointercancel = endDrag;
  canvas.onpointerleave = requireScan(() => viewer.renderReadout(viewer.cursor));
  canvas.oncontextmenu = (event) => event.preventDefault();
  // The clicks of a double click have moved the cursor, so it is restored.
  canvas.onclick = ({ detail: clickCount }) => {
    if (clickCount === 1) cursorBeforeFirstClick = cursorBeforePress;
    onCursorPlaced();
  };
  canvas.ondblclick = requireScan(() => {
    viewer.largeAxis = axis;
    viewer.moveCursor(cursorBeforeFirstClick ?? cursorBeforePress ?? viewer.cursor);
    onCursorPlaced();
  });
}

function bindSliceControls({ figure, slider, axis }) {
  let wheelDelta = 0;
  const handleWheel = (event) => {
    event.preventDefault();
    if (event.ctrlKey) return viewer.setZoom(viewer.zoom * 2 ** clamp(-event.deltaY / 100, -0.5, 0.5));
    wheelDelta += event.deltaY;
    if (Math.abs(wheelDelta) < WHEEL_DELTA_PER_SLICE) return;
    viewer.stepSlice(-Math.sign(wheelDelta), axis);
    wheelDelta = 0;
  };
  figure.addEventListener("wheel", requireScan(handleWheel), { passive: false });
  slider.oninput = requireScan(() => viewer.stepSlice(slider.value - viewer.cursor[axis], axis));
}

// `onCursorPlaced` is called after each click in a slice.
export function bindViewerControls(onCursorPlaced) {
  for (const pane of viewer.panes) {
    bindPointer(pane, onCursorPlaced);
    bindSliceControls(pane);
  }
  const applyWindow = () => viewer.setWindow(getElement("level").valueAsNumber, getElement("width").valueAsNumber);
  getElement("level").oninput = applyWindow;
  getElement("width").oninput = applyWindow;
  getElement("overlay").onclick = () => viewer.update({ showsOverlay: !viewer.showsOverlay });
  getElement("fill").onclick = () => viewer.update({ isFilled: !viewer.isFilled, showsOverlay: true });
  getElement("earlier").onclick = () => viewer.toggleVisit();
  getElement("opacity").oninput = () => viewer.update({ isFilled: true, showsOverlay: true });
  getElement("zoom").oninput = ({ target }) => viewer.setZoom(2 ** target.value);
  getElement("reset").onclick = () => viewer.resetDisplay();
  // A focused slider would capture the arrow keys.
  for (const slider of document.querySelectorAll("input[type=range]")) slider.onpointerup = () => slider.blur();
  new ResizeObserver(() => viewer.draw()).observe(getElement("planes"));
}
