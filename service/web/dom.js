// DOM and formatting helpers. Text is always inserted as text nodes, never parsed as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const cloneTemplate = (id) => getElement(id).content.cloneNode(true);

/** Skips identical text, because a screen reader announces a live region on every write. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function createSwatch(colour) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = `rgb(${colour.join(" ")})`;
  return swatch;
}

/** Returns the nodes of `text` with a full stop. Text between backticks becomes a code element. */
export function createSentence(text) {
  const sentence = /[.?!…]$/.test(text) ? text : `${text}.`;
  const createNode = (part, index) => (index % 2 ? createElement("code", {}, part) : part);
  return sentence.split("`").map(createNode);
}

export function showWarnings(list, warnings) {
  const createItem = (text) => createElement("li", {}, "Note: ", ...createSentence(text));
  list.replaceChildren(...warnings.map(createItem));
}

export function saveBlob(blob, filename) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Makes `button` open the hidden file `input`, and passes the selection to `handleFiles`. */
export function bindFilePicker(button, input, handleFiles) {
  button.onclick = () => input.click();
  input.onchange = () => {
    const files = [...input.files];
    input.value = ""; // Otherwise, selecting the same file again fires no event.
    if (files.length) handleFiles(files);
  };
}

/** Runs `runAction` on a click, unless it is still running or the click is a repeated one. */
export function bindExclusiveAction(button, runAction) {
  button.onclick = async (event) => {
    if (event.detail > 1 || button.ariaDisabled) return;
    button.ariaDisabled = true; // Unlike `disabled`, this keeps the keyboard focus.
    try {
      await runAction();
    } finally {
      button.ariaDisabled = null;
    }
  };
}

export const formatCount = (count) => count.toLocaleString("en");
export const formatPointCount = (count) => `${formatCount(count)} point${count === 1 ? "" : "s"}`;
export const formatPercentage = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatPosition = (xyz) => xyz.map((value) => value.toFixed(2)).join(", ");

export function formatDuration(seconds) {
  const [divisor, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  const value = seconds / divisor;
  return `${value < 10 ? value.toPrecision(2) : Math.round(value)}\u00a0${unit}`;
}
