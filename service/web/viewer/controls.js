// Mouse, touch and keyboard controls for a viewer's canvas.

export const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
};
const ZOOM_FACTORS = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 };
const CLICK_TOLERANCE_PIXELS = 4;

export const CONTROLS_HINT =
  "Drag to rotate, Shift-drag to pan, scroll to zoom, click a point for details";

export function attachControls(canvas, viewer) {
  attachPointerControls(canvas, viewer);
  attachKeyboardControls(canvas, viewer);
}

/** `dx` and `dy` are fractions of the canvas's height. */
function applyDrag(viewer, dx, dy, isPanning) {
  viewer.updateCamera((camera) =>
    isPanning ? camera.panView(dx, dy) : camera.rotateView(-3 * dx, 3 * dy),
  );
}

/** The result is at least one pixel, so it is a safe divisor. */
const measureDistance = (a, b) => Math.max(Math.hypot(a[0] - b[0], a[1] - b[1]), 1);

function attachPointerControls(canvas, viewer) {
  const pointerPositions = new Map();
  let dragDistance = 0;

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointerPositions.set(event.pointerId, [event.clientX, event.clientY]);
    dragDistance = 0;
  };
  canvas.onlostpointercapture = (event) => pointerPositions.delete(event.pointerId);
  canvas.onpointermove = (event) => {
    const previous = pointerPositions.get(event.pointerId);
    if (!previous) return;
    const current = [event.clientX, event.clientY];
    pointerPositions.set(event.pointerId, current);
    dragDistance += measureDistance(previous, current);
    const otherPointer = [...pointerPositions.values()].find((position) => position !== current);
    if (otherPointer) {
      const factor =
        measureDistance(current, otherPointer) / measureDistance(previous, otherPointer);
      viewer.updateCamera((camera) => camera.zoomView(factor));
    }
    const divisor = canvas.clientHeight * pointerPositions.size;
    const [dx, dy] = current.map((value, axis) => (value - previous[axis]) / divisor);
    applyDrag(viewer, dx, dy, otherPointer || event.shiftKey || event.buttons > 1);
  };
  canvas.onclick = (event) => {
    if (dragDistance >= CLICK_TOLERANCE_PIXELS) return;
    viewer.inspectPoint(event.offsetX, event.offsetY, event.detail > 1);
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1);
    viewer.updateCamera((camera) => camera.zoomView(Math.exp(-deltaPixels / 600)));
  };
}

function attachKeyboardControls(canvas, viewer) {
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key } = event;
    if (key in ARROW_DIRECTIONS) {
      applyDrag(viewer, ...ARROW_DIRECTIONS[key].map((step) => step / 25), event.shiftKey);
    } else if (key in ZOOM_FACTORS) {
      viewer.updateCamera((camera) => camera.zoomView(ZOOM_FACTORS[key]));
    } else if (key === "Home") {
      viewer.updateCamera((camera) => camera.resetView());
    } else if (key === "Enter") {
      viewer.inspectPoint(canvas.clientWidth / 2, canvas.clientHeight / 2);
    } else {
      return;
    }
    event.preventDefault();
  };
}
