// The API key dialog. A key is verified before it replaces the one in session storage.

import { getElement } from "../dom.js";
import { INITIAL_TENANT_STATE, updateState } from "../store.js";

const STORAGE_KEY = "echosweep key";
const dialog = getElement("key-dialog");
const form = dialog.querySelector("form");
const changeButton = getElement("change-key");
let pendingPrompt = null;

export const getApiKey = () => sessionStorage.getItem(STORAGE_KEY);

export function getAuthHeaders(apiKey = getApiKey()) {
  if (!apiKey) return {};
  // A header value is a byte string, and the server decodes it as UTF-8.
  const byteString = String.fromCharCode(...new TextEncoder().encode(apiKey));
  return { Authorization: `Bearer ${byteString}` };
}

/** Resolves to whether the user entered a valid key. Concurrent calls share one dialog. */
export function promptForApiKey(reason) {
  pendingPrompt ??= new Promise((resolve) => {
    dialog.onclose = () => {
      form.reset();
      pendingPrompt = null;
      resolve(dialog.returnValue === "use");
    };
    getElement("key-reason").textContent = reason;
    changeButton.hidden = false;
    dialog.returnValue = "";
    dialog.showModal();
  });
  return pendingPrompt;
}

function storeApiKey(apiKey) {
  const previousKey = getApiKey();
  if (apiKey) sessionStorage.setItem(STORAGE_KEY, apiKey);
  else sessionStorage.removeItem(STORAGE_KEY);
  const mayChangeTenant = previousKey && apiKey !== previousKey;
  updateState({ errors: [], ...(mayChangeTenant && INITIAL_TENANT_STATE) });
  if (apiKey) document.dispatchEvent(new Event("apikeychange"));
}

/** Resolves to the reason why `apiKey` cannot be used, or to null if the server accepts it. */
async function verifyApiKey(apiKey) {
  try {
    const { status } = await fetch("models", { headers: getAuthHeaders(apiKey) });
    return status === 401 ? "The server rejected that key." : null;
  } catch {
    return "The key could not be verified, because the server did not respond.";
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const action = event.submitter.value;
  const apiKey = action === "use" ? form.elements.key.value.trim() : null;
  const rejection = action === "use" && (await verifyApiKey(apiKey));
  if (!dialog.open) return;
  if (rejection) {
    getElement("key-reason").textContent = rejection;
    form.elements.key.select();
    return;
  }
  storeApiKey(apiKey);
  dialog.close(action);
};

changeButton.hidden = !getApiKey();
changeButton.onclick = () => promptForApiKey("A key gives access only to its tenant's jobs.");
