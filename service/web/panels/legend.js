// The class legend, whose checkboxes control the visibility of each class.

import { createElement, createSwatch, formatCount, getElement } from "../dom.js";
import { getState, subscribe, updateState } from "../store.js";

function hideClassesWhere(predicate) {
  const names = getState().cloudResult.classes.map(({ name }) => name);
  updateState({ hiddenClassNames: new Set(names.filter(predicate)) });
}

function createRow({ name, colour, pointCount }) {
  const checkbox = createElement("input", { type: "checkbox", value: name, ariaLabel: name });
  checkbox.onchange = () =>
    hideClassesWhere((other) =>
      other === name ? !checkbox.checked : getState().hiddenClassNames.has(other),
    );
  const label = createElement(
    "label",
    {},
    checkbox,
    createSwatch(colour),
    createElement("span", { className: "name" }, name),
    createElement("span", { className: "muted" }, formatCount(pointCount)),
  );
  const onclick = () => hideClassesWhere((other) => other !== name);
  const properties = { className: "text-button", ariaLabel: `Only ${name}`, onclick };
  return createElement("li", {}, label, createElement("button", properties, "only"));
}

/** Lists the `categories` that have points, largest first. */
export function showLegend(categories) {
  const nonEmptyCategories = categories.filter(({ pointCount }) => pointCount);
  nonEmptyCategories.sort((a, b) => b.pointCount - a.pointCount);
  getElement("legend").replaceChildren(...nonEmptyCategories.map(createRow));
  renderCheckboxes(getState());
}

function renderCheckboxes({ hiddenClassNames }) {
  for (const checkbox of getElement("legend").querySelectorAll("input")) {
    checkbox.checked = !hiddenClassNames.has(checkbox.value);
  }
}

getElement("all-classes").onclick = () => hideClassesWhere(() => false);
getElement("no-classes").onclick = () => hideClassesWhere(() => true);
subscribe(["hiddenClassNames"], renderCheckboxes);
