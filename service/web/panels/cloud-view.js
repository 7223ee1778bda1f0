// The view of the labelled cloud, with its summary, legend and filters.

import {
  formatCount, formatPercentage, formatPointCount, formatPosition, getElement, showWarnings,
} from "../dom.js";
import { subscribe, updateState } from "../store.js";
import { COLORMAPS } from "../viewer/colormap.js";
import { adaptColours } from "../viewer/palette.js";
import { packPoints } from "../viewer/points.js";
import { Viewer } from "../viewer/viewer.js";
import { showLegend } from "./legend.js";

const viewer = new Viewer(getElement("cloud-view"));
// These are derived from the state.
let renderedResult = null;
let categories = [];

function renderResult({ cloudResult }) {
  getElement("cloud-empty").hidden = Boolean(cloudResult);
  for (const id of ["cloud-result", "cloud-tools", "cloud-view"]) {
    getElement(id).hidden = !cloudResult;
  }
  getElement("cloud-name").textContent = cloudResult?.file.name ?? "";
  getElement("cloud-summary").textContent = cloudResult?.summary ?? "";
  if (cloudResult) showPoints(cloudResult);
  renderedResult = cloudResult;
}

function showPoints({ file, ply, classes, classIndices, up }) {
  const coordinateAccessors = ["x", "y", "z"].map(ply.getColumn);
  const getConfidence = ply.getColumn("confidence");
  const getClassIndex = (row) => classIndices[row];
  const points = packPoints(ply.rowCount, coordinateAccessors, getClassIndex, getConfidence);
  const describeRow = (row) =>
    `Point ${row}: ${classes[classIndices[row]].name}, ` +
    `confidence ${formatPercentage(getConfidence(row))}, ` +
    `at ${formatPosition(coordinateAccessors.map((getCoordinate) => getCoordinate(row)))}`;
  const keepsCamera = renderedResult?.file === file && renderedResult.up === up;
  const cameraOptions = { up: parseDirection(up), forward: [1, 0, 0], yaw: 0.6, pitch: 0.55 };
  viewer.showPoints(points, keepsCamera ? null : cameraOptions, describeRow);
}

function renderLegend({ cloudResult, theme }) {
  const classes = cloudResult?.classes ?? [];
  const colours = adaptColours(classes.map(({ colour }) => colour), theme);
  categories = classes.map(({ name }, index) => ({ name, colour: colours[index], pointCount: 0 }));
  for (const index of cloudResult?.classIndices ?? []) {
    if (index >= 0) categories[index].pointCount++;
  }
  showLegend(categories);
}

function renderFilters({ cloudResult, theme, hiddenClassNames, colourBy, minConfidence }) {
  if (!cloudResult) return;
  const colourByValue = colourBy === "confidence";
  viewer.setStyle(
    categories.map(({ name, colour }) => ({ colour, isVisible: !hiddenClassNames.has(name) })),
    { colormap: COLORMAPS[theme], colourByValue, minValue: minConfidence },
  );
  getElement("confidence-scale").hidden = !colourByValue;
  getElement("min-confidence-value").textContent = formatPercentage(minConfidence);
  const visibleCount = formatCount(viewer.countVisiblePoints());
  getElement("visible-count").textContent =
    `Showing ${visibleCount} of ${formatPointCount(cloudResult.ply.rowCount)}.`;
}

/** Parses a vector such as "0.2,0,0.98", or an axis such as "-y". */
function parseDirection(text) {
  if (text.includes(",")) return text.split(",").map(Number);
  const sign = text.startsWith("-") ? -1 : 1;
  return ["x", "y", "z"].map((axis) => (text.toLowerCase().endsWith(axis) ? sign : 0));
}

getElement("colour-by").onchange = ({ target }) => updateState({ colourBy: target.value });
getElement("min-confidence").oninput = ({ target }) =>
  updateState({ minConfidence: target.valueAsNumber });

// The order matters: each of the first three uses what the previous one derived.
subscribe(["cloudResult"], renderResult);
subscribe(["cloudResult", "theme"], renderLegend);
subscribe(["cloudResult", "theme", "hiddenClassNames", "colourBy", "minConfidence"], renderFilters);
subscribe(["cloudWarnings"], ({ cloudWarnings }) =>
  showWarnings(getElement("cloud-warnings"), cloudWarnings),
);
