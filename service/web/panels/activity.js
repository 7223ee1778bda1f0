// The error banner and the progress bars of transfers. Both are visible from every tab.

import { cloneTemplate, createElement, createSentence, getElement, setText } from "../dom.js";
import { getState, subscribe, updateState } from "../store.js";

const transferRows = new Map(); // by AbortController

export function showError(message) {
  const { errors } = getState();
  if (!errors.includes(message)) updateState({ errors: [...errors, message] });
}

export const clearErrors = () => updateState({ errors: [] });

/** Runs `runTask`, and shows any error but an abort as "Could not <action>: <message>." */
export async function reportErrors(action, runTask) {
  try {
    return await runTask();
  } catch (error) {
    if (error.name !== "AbortError") showError(`Could not ${action}: ${error.message}`);
  }
}

/**
 * Runs `runTask` while the page shows a progress bar and a Stop button.
 * `runTask` receives the request options `{signal, onProgress}`.
 */
export async function trackTransfer(label, runTask, controller = new AbortController()) {
  const updateTransfers = (transform) =>
    updateState({ transfers: transform(getState().transfers) });
  const onProgress = (fraction) =>
    updateTransfers((transfers) =>
      transfers.map((item) => (item.controller === controller ? { ...item, fraction } : item)),
    );
  updateTransfers((transfers) => [...transfers, { controller, label }]);
  try {
    return await runTask({ signal: controller.signal, onProgress });
  } finally {
    updateTransfers((transfers) => transfers.filter((item) => item.controller !== controller));
  }
}

function renderErrors({ errors }) {
  const paragraphs = errors.map((message) => createElement("p", {}, ...createSentence(message)));
  getElement("alert").hidden = !errors.length;
  getElement("errors").replaceChildren(...paragraphs);
}

/** Updates rows in place, which preserves the keyboard focus. */
function renderTransfers({ transfers }) {
  for (const [controller, row] of transferRows) {
    if (transfers.some((item) => item.controller === controller)) continue;
    row.remove();
    transferRows.delete(controller);
  }
  for (const { controller, label, fraction } of transfers) {
    if (!transferRows.has(controller)) {
      const row = cloneTemplate("transfer").firstElementChild;
      row.querySelector("button").onclick = () => controller.abort();
      getElement("transfers").append(row);
      transferRows.set(controller, row);
    }
    const [text, progressBar] = transferRows.get(controller).children;
    setText(text, `${label}…`);
    // After the upload, the bar is indeterminate, because the server's processing time is unknown.
    if (fraction < 1) progressBar.value = fraction;
    else progressBar.removeAttribute("value");
  }
}

getElement("dismiss-errors").onclick = clearErrors;
subscribe(["errors"], renderErrors);
subscribe(["transfers"], renderTransfers);
