// The depth maps of a reconstruction's layers, for one view at a time.

import { createElement, getElement } from "../dom.js";
import { normaliseDepth } from "../viewer/colormap.js";
import { ARROW_DIRECTIONS } from "../viewer/controls.js";
import { clamp } from "../viewer/vectors.js";

const ECHO_STATE_LABELS = ["no echo", "one echo", "two echoes"];
const LARGE_STEP_PIXELS = 10;

export class DepthMaps {
  constructor(parent) {
    this.figureContainer = parent.querySelector(".maps");
    this.readout = parent.querySelector(".readout");
    this.marker = parent.querySelector(".marker");
    new ResizeObserver(() => (this.marker.hidden = true)).observe(parent);
    [this.viewSlider, this.viewCaption] = getElement("view-selector").children;
    this.measuredOnlyCheckbox = getElement("measured-only");
    this.viewSlider.oninput = this.measuredOnlyCheckbox.onchange = () =>
      this.showLayers(this.layerNames, this.colormap);
  }

  /** `arrays` holds depth.npz. `depthRange` is the colormap's `[min, max]` in metres. */
  setArrays(arrays, depthRange) {
    Object.assign(this, { arrays, depthRange });
    [this.viewCount, this.height, this.width] = arrays.hidden.shape;
    this.cursor = { row: this.height >> 1, column: this.width >> 1 };
    const attributes = { max: this.viewCount - 1, value: 0, disabled: this.viewCount < 2 };
    Object.assign(this.viewSlider, attributes);
  }

  showLayers(layerNames, colormap) {
    Object.assign(this, { layerNames, colormap });
    const viewIndex = this.viewSlider.valueAsNumber;
    const suffix = viewIndex >= this.arrays.echo_state.shape[0] ? ", a query pose" : "";
    this.viewCaption.textContent = `${viewIndex + 1} of ${this.viewCount}${suffix}`;
    this.readout.textContent = "";
    this.marker.hidden = true;
    this.viewOffset = viewIndex * this.height * this.width;
    this.figureContainer.replaceChildren(...layerNames.map((name) => this.#createFigure(name)));
  }

  #createFigure(layerName) {
    const { width, height, viewOffset, arrays } = this;
    const packedColours = new Uint32Array(this.colormap.buffer);
    const isMasked = layerName === "hidden" && this.measuredOnlyCheckbox.checked;
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    const depths = arrays[layerName].data.subarray(viewOffset, viewOffset + pixels.length);
    depths.forEach((depth, index) => {
      if (Number.isNaN(depth)) return;
      if (isMasked && !arrays.hidden_support.data[viewOffset + index]) return;
      pixels[index] = packedColours[Math.round(255 * normaliseDepth(depth, this.depthRange))];
    });
    const ariaLabel = `Depth of the ${layerName} layer. Arrow keys select a pixel.`;
    const canvas = createElement("canvas", { width, height, role: "application", ariaLabel });
    canvas.tabIndex = 0;
    canvas.getContext("2d").putImageData(image, 0, 0);
    canvas.onpointermove = canvas.onpointerdown = (event) => this.#handlePointer(canvas, event);
    canvas.onkeydown = (event) => this.#handleKey(canvas, event);
    canvas.onfocus = () => this.#selectPixel(canvas, this.cursor);
    const caption = createElement("figcaption", { className: "muted" }, layerName);
    return createElement("figure", {}, canvas, caption);
  }

  /** Returns the scale of `object-fit: contain`, which centres the image in the canvas's box. */
  #computeScale(canvas) {
    return Math.min(canvas.clientWidth / this.width, canvas.clientHeight / this.height);
  }

  #handlePointer(canvas, event) {
    const { width, height } = this;
    const scale = this.#computeScale(canvas);
    const column = Math.floor((event.offsetX - canvas.clientWidth / 2) / scale + width / 2);
    const row = Math.floor((event.offsetY - canvas.clientHeight / 2) / scale + height / 2);
    if (column < 0 || column >= width || row < 0 || row >= height) return;
    this.#selectPixel(canvas, { row, column });
  }

  #handleKey(canvas, event) {
    if (!(event.key in ARROW_DIRECTIONS)) return;
    event.preventDefault();
    const [dx, dy] = ARROW_DIRECTIONS[event.key];
    const step = event.shiftKey ? LARGE_STEP_PIXELS : 1;
    const row = clamp(this.cursor.row + step * dy, 0, this.height - 1);
    const column = clamp(this.cursor.column + step * dx, 0, this.width - 1);
    this.#selectPixel(canvas, { row, column });
  }

  #selectPixel(canvas, { row, column }) {
    const { width, height, arrays } = this;
    this.cursor = { row, column };
    const scale = this.#computeScale(canvas);
    const x = canvas.offsetLeft + canvas.clientWidth / 2 + (column + 0.5 - width / 2) * scale;
    const y = canvas.offsetTop + canvas.clientHeight / 2 + (row + 0.5 - height / 2) * scale;
    Object.assign(this.marker.style, { left: `${x}px`, top: `${y}px` });
    this.marker.hidden = false;
    const getValue = (name) => arrays[name].data[this.viewOffset + row * width + column];
    const formatDepth = (name) =>
      `${name} ${Number.isNaN(getValue(name)) ? "none" : `${getValue(name).toFixed(2)} m`}`;
    const isInferred = !Number.isNaN(getValue("hidden")) && !getValue("hidden_support");
    const fields = [
      formatDepth("foreground"),
      formatDepth("hidden") + (isInferred ? " (inferred)" : ""),
      ECHO_STATE_LABELS[getValue("echo_state")], // undefined for a query pose
    ];
    this.readout.textContent = `Row ${row}, column ${column}: ${fields.filter(Boolean).join(", ")}`;
  }
}
