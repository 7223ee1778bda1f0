// A 3D point viewer with progressive rendering. It redraws only after a change. Each frame draws
// the points that fit in a time budget, and later frames add the rest while the camera is idle.

import { cloneTemplate } from "../dom.js";
import { reportErrors } from "../panels/activity.js";
import { Camera } from "./camera.js";
import { attachControls, CONTROLS_HINT } from "./controls.js";
import { CATEGORY_OFFSET, STRIDE, VALUE_OFFSET } from "./points.js";
import { Renderer } from "./renderer.js";
import { computePointSize } from "./shaders.js";
import { addScaled, clamp } from "./vectors.js";

const FRAME_BUDGET_MS = 20;
const MIN_POINTS_PER_FRAME = 20_000;
const IDLE_BUDGET_FACTOR = 4; // multiplies the points per frame while the camera is idle
const PICK_RADIUS_PIXELS = 12;

export class Viewer {
  #pointsPerFrame = 100_000;
  #drawnCount = 0;
  #frameRequestId = 0;
  #selectedIndex = -1;

  constructor(parent) {
    parent.append(cloneTemplate("viewer"));
    const canvas = (this.canvas = parent.querySelector("canvas"));
    this.readout = parent.querySelector(".readout");
    this.marker = parent.querySelector(".marker");
    this.sizeSlider = parent.querySelector("input");
    this.sizeSlider.oninput = () => this.#scheduleRedraw();
    parent.querySelector("[name=reset]").onclick = () =>
      this.updateCamera((camera) => camera.resetView());
    parent.querySelector("[name=top-view]").onclick = () =>
      this.updateCamera((camera) => camera.rotateView(-camera.yaw, Math.PI));
    attachControls(canvas, this);
    new ResizeObserver(() => this.#scheduleRedraw()).observe(canvas);
    // The browser restores a lost context only if this event's default is prevented.
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
    canvas.addEventListener("webglcontextrestored", () => {
      this.renderer = null;
      this.#uploadPoints();
    });
  }

  /**
   * `points` is a result of `packPoints`, and `describeRow(row)` returns a point's readout.
   * If `cameraOptions` is null, the camera stays where it is.
   */
  showPoints(points, cameraOptions, describeRow) {
    if (cameraOptions || !this.points.count) {
      this.cameraOptions = cameraOptions ?? this.cameraOptions;
      this.camera = new Camera(this.cameraOptions, points.radius);
    } else {
      const centreShift = addScaled(this.points.centre, points.centre, -1);
      this.camera.target = addScaled(this.camera.target, centreShift);
    }
    Object.assign(this, { points, describeRow });
    this.#selectPoint(-1);
    this.#uploadPoints();
  }

  /** Each category is `{colour, isVisible}`. Points with a value below `minValue` are hidden. */
  setStyle(categories, { minValue = 0, ...colourOptions }) {
    const rgba = categories.flatMap(({ colour, isVisible }) => [...colour, 255 * isVisible]);
    const palette = Uint8Array.from(rgba);
    this.style = { palette, minValue: Math.fround(minValue), ...colourOptions };
    const index = this.#selectedIndex;
    if (index >= 0 && !this.#isVisible(index * STRIDE)) this.#selectPoint(-1);
    this.#scheduleRedraw();
  }

  updateCamera(applyChange) {
    applyChange(this.camera);
    this.#scheduleRedraw();
  }

  /** Describes the point at the canvas position (x, y). With `focus`, it also zooms in on it. */
  inspectPoint(x, y, focus = false) {
    const index = this.#pickPoint(x, y);
    this.#selectPoint(index);
    if (index < 0 || !focus) return;
    const target = [...this.points.data.subarray(index * STRIDE, index * STRIDE + 3)];
    this.updateCamera((camera) => Object.assign(camera, { target }).zoomView(2));
  }

  countVisiblePoints() {
    let count = 0;
    for (let offset = 0; offset < this.points.data.length; offset += STRIDE) {
      count += this.#isVisible(offset);
    }
    return count;
  }

  #selectPoint(index) {
    const { count, rows } = this.points;
    const hint = count ? CONTROLS_HINT : "There are no valid points to draw";
    this.#selectedIndex = index;
    this.readout.textContent = index < 0 ? hint : this.describeRow(rows[index]);
    this.#updateMarker();
  }

  #updateMarker() {
    this.marker.hidden = true;
    if (this.#selectedIndex < 0) return;
    const { width, height, pixelRatio, matrix } = this.#computeProjection();
    const [x, y, depth] = this.#projectPoint(this.#selectedIndex, matrix, width, height);
    this.marker.hidden = !(depth > 0 && x >= 0 && x <= width && y >= 0 && y <= height);
    Object.assign(this.marker.style, { left: `${x / pixelRatio}px`, top: `${y / pixelRatio}px` });
  }

  /** Returns a point's framebuffer position, from the top left, and its depth. */
  #projectPoint(index, matrix, width, height) {
    const { data } = this.points;
    const offset = index * STRIDE;
    const applyRow = (start) =>
      matrix[start] * data[offset] +
      matrix[start + 1] * data[offset + 1] +
      matrix[start + 2] * data[offset + 2] +
      matrix[start + 3];
    const depth = applyRow(12);
    const isClipped = applyRow(8) < -depth;
    const x = ((1 + applyRow(0) / depth) * width) / 2;
    return [x, ((1 - applyRow(4) / depth) * height) / 2, isClipped ? 0 : depth];
  }

  /**
   * Returns the index of the point drawn at a canvas position, by repeating the rasteriser's
   * coverage and depth tests. On the background, returns the nearest point in the radius, or -1.
   */
  #pickPoint(canvasX, canvasY) {
    const { width, height, pixelRatio, matrix, pointSize, referenceDistance } =
      this.#computeProjection();
    const pixelX = Math.floor(canvasX * pixelRatio) + 0.5;
    const pixelY = Math.floor(canvasY * pixelRatio) + 0.5;
    let [coveringIndex, minDepth] = [-1, Infinity];
    let [nearestIndex, minDistance] = [-1, PICK_RADIUS_PIXELS * pixelRatio];
    for (let index = 0; index < this.points.count; index++) {
      const [x, y, depth] = this.#projectPoint(index, matrix, width, height);
      if (depth <= 0 || depth >= minDepth || !this.#isVisible(index * STRIDE)) continue;
      const distance = Math.max(Math.abs(x - pixelX), Math.abs(y - pixelY));
      if (2 * distance <= computePointSize(pointSize, referenceDistance, depth)) {
        [coveringIndex, minDepth] = [index, depth];
      } else if (distance < minDistance) {
        [nearestIndex, minDistance] = [index, distance];
      }
    }
    return coveringIndex >= 0 ? coveringIndex : nearestIndex;
  }

  #isVisible(offset) {
    const { data } = this.points;
    const { palette, minValue } = this.style;
    const alpha = palette[4 * data[offset + CATEGORY_OFFSET] + 3];
    return alpha > 0 && data[offset + VALUE_OFFSET] >= minValue;
  }

  #uploadPoints() {
    reportErrors("draw in 3D", () => {
      this.renderer ??= new Renderer(this.canvas);
      this.renderer.uploadVertices(this.points.data);
      this.#scheduleRedraw();
    });
  }

  #scheduleRedraw() {
    this.#drawnCount = 0;
    this.canvas.ariaBusy = true;
    this.#frameRequestId ||= requestAnimationFrame(() => this.#drawFrame());
  }

  #drawFrame() {
    const { canvas, renderer, points } = this;
    this.#frameRequestId = 0;
    if (!renderer || !canvas.clientWidth || !canvas.clientHeight) return;
    if (!this.#drawnCount) this.#beginImage();
    const maxCount = this.#pointsPerFrame * (this.#drawnCount ? IDLE_BUDGET_FACTOR : 1);
    const count = Math.min(maxCount, points.count - this.#drawnCount);
    const elapsedMs = renderer.drawPoints(this.#drawnCount, count);
    renderer.presentImage();
    if (count >= this.#pointsPerFrame || elapsedMs > FRAME_BUDGET_MS) {
      const estimate = (count * FRAME_BUDGET_MS) / elapsedMs;
      const maxEstimate = 2 * this.#pointsPerFrame;
      this.#pointsPerFrame = Math.round(clamp(estimate, MIN_POINTS_PER_FRAME, maxEstimate));
    }
    this.#drawnCount += count;
    if (this.#drawnCount < points.count) {
      this.#frameRequestId = requestAnimationFrame(() => this.#drawFrame());
    } else {
      canvas.ariaBusy = false;
    }
  }

  #beginImage() {
    const { width, height, pixelRatio, ...uniforms } = this.#computeProjection();
    this.renderer.beginImage(width, height, { ...this.style, ...uniforms });
    this.#updateMarker();
  }

  /** Returns the framebuffer's size and the uniforms that determine which pixels a point covers. */
  #computeProjection() {
    const { canvas, camera, points } = this;
    const pixelRatio = Math.min(devicePixelRatio, 2);
    const width = Math.ceil(canvas.clientWidth * pixelRatio);
    const height = Math.ceil(canvas.clientHeight * pixelRatio);
    const defaultPointSize = clamp(canvas.clientHeight / Math.sqrt(points.count), 1.5, 8);
    return {
      width,
      height,
      pixelRatio,
      matrix: camera.computeMatrix(width / height),
      pointSize: defaultPointSize * pixelRatio * 2 ** this.sizeSlider.value,
      referenceDistance: camera.initialPose.distance,
    };
  }
}
