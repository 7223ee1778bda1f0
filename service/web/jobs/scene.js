// The views of a finished reconstruction: both layers in 3D, their depth maps, and the preview.

import { createElement, createSwatch, formatPosition, getElement } from "../dom.js";
import { DepthMaps } from "../panels/depth-maps.js";
import { subscribe, updateState } from "../store.js";
import { COLORMAPS, normaliseDepth } from "../viewer/colormap.js";
import { estimateQuantiles, packPoints } from "../viewer/points.js";
import { Viewer } from "../viewer/viewer.js";

// These colours contrast with the backgrounds of both themes.
const LAYERS = [
  { name: "foreground", colour: [204, 104, 16] },
  { name: "hidden", colour: [60, 128, 238] },
];
const PANE_IDS = { cloud: "scene-view", maps: "depth-maps", preview: "preview" };
const viewer = new Viewer(getElement("scene-view"));
const depthMaps = new DepthMaps(getElement("depth-maps"));
const previewImage = getElement("preview").querySelector("img");

function renderScene({ scene }) {
  getElement("scene-tools").hidden = !scene;
  URL.revokeObjectURL(previewImage.src);
  if (!scene) return;
  const { arrays, previewBlob, clouds } = scene;
  const depthRange = estimateDepthRange(arrays);
  getElement("depth-scale").firstElementChild.textContent = `${depthRange[0].toFixed(1)} m`;
  getElement("depth-scale").lastElementChild.textContent = `${depthRange[1].toFixed(1)} m`;
  showClouds(clouds, arrays.poses.data, depthRange);
  depthMaps.setArrays(arrays, depthRange);
  previewImage.src = URL.createObjectURL(previewBlob);
}

/** Returns one `[min, max]` for both layers and all views, so that their colours are comparable. */
function estimateDepthRange(arrays) {
  const bounds = LAYERS.flatMap(({ name }) => {
    const { data } = arrays[name];
    return estimateQuantiles(data.length, (index) => data[index], [0.01, 0.99]);
  }).filter((bound) => bound > 0);
  const minDepth = bounds.length ? Math.min(...bounds) : 0;
  return [minDepth, Math.max(...bounds, minDepth + 0.1)];
}

/** Orients the camera by the first of `poses`, and colours points by their range from it. */
function showClouds([foreground, hidden], poses, depthRange) {
  const getPoseColumn = (index) => [poses[index], poses[4 + index], poses[8 + index]];
  const origin = getPoseColumn(3);
  const getLayerIndex = (row) => Number(row >= foreground.rowCount);
  const coordinateAccessors = ["x", "y", "z"].map((axis) => {
    const [getForeground, getHidden] = [foreground.getColumn(axis), hidden.getColumn(axis)];
    return (row) =>
      getLayerIndex(row) ? getHidden(row - foreground.rowCount) : getForeground(row);
  });
  const [getX, getY, getZ] = coordinateAccessors;
  const getRange = (row) =>
    Math.hypot(getX(row) - origin[0], getY(row) - origin[1], getZ(row) - origin[2]);
  const normaliseRange = (row) => normaliseDepth(getRange(row), depthRange);
  const rowCount = foreground.rowCount + hidden.rowCount;
  const points = packPoints(rowCount, coordinateAccessors, getLayerIndex, normaliseRange);
  const cameraOptions = {
    up: getPoseColumn(1).map((value) => -value), // The sensor's y axis points down.
    forward: getPoseColumn(2),
    yaw: 0.45,
    pitch: 0.35,
  };
  const describeRow = (row) =>
    `A point of the ${LAYERS[getLayerIndex(row)].name} layer, ` +
    `at ${formatPosition([getX(row), getY(row), getZ(row)])}, ` +
    `${getRange(row).toFixed(2)} m from the first view`;
  viewer.showPoints(points, cameraOptions, describeRow);
}

function renderPanes({ scene, scenePane, sceneLayer, theme }) {
  for (const [pane, id] of Object.entries(PANE_IDS)) {
    getElement(id).hidden = !scene || pane !== scenePane;
  }
  if (!scene) return;
  const layers = LAYERS.map((layer) => ({
    ...layer,
    isVisible: [layer.name, "both"].includes(sceneLayer),
  }));
  const colourByLayer = scenePane === "cloud" && sceneLayer === "both";
  getElement("layer").hidden = scenePane === "preview";
  getElement("depth-scale").hidden = scenePane === "preview" || colourByLayer;
  getElement("layer-legend").hidden = !colourByLayer;
  const colormap = COLORMAPS[theme];
  viewer.setStyle(layers, { colormap, colourByValue: !colourByLayer });
  const visibleNames = layers.filter(({ isVisible }) => isVisible).map(({ name }) => name);
  depthMaps.showLayers(visibleNames, colormap);
}

getElement("show-as").onchange = ({ target }) => updateState({ scenePane: target.value });
getElement("layer").onchange = ({ target }) => updateState({ sceneLayer: target.value });
getElement("layer-legend").append(
  ...LAYERS.map(({ name, colour }) => createElement("li", {}, createSwatch(colour), name)),
);
subscribe(["scene"], renderScene);
subscribe(["scene", "scenePane", "sceneLayer", "theme"], renderPanes);
