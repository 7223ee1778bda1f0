// HTTP requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { getApiKey, getAuthHeaders, promptForApiKey } from "../panels/api-key.js";

/**
 * Resolves to `{status, body, getHeader}`, where `body` is a Blob. On status 401, it prompts for
 * an API key and retries, unless `options.isBackground`. Other failures reject with an Error that
 * has a `status` or `isNetworkError`.
 */
export async function sendRequest(method, path, options = {}) {
  for (;;) {
    const apiKey = getApiKey();
    const response = await sendXhr(method, path, options);
    if (response.status >= 200 && response.status < 300) return response;
    if (response.status !== 401 || options.isBackground) throw await createHttpError(response);
    if (apiKey !== getApiKey()) continue;
    const reason = apiKey ? "The server rejected that key." : "This server requires a key.";
    if (!(await promptForApiKey(reason))) throw await createHttpError(response);
  }
}

export async function requestJson(method, path, options) {
  const { body } = await sendRequest(method, path, options);
  return JSON.parse(await body.text());
}

/** Yields the JSON data of server-sent events. EventSource cannot send an Authorization header. */
export async function* streamEvents(path, signal) {
  const throwNetworkError = ({ message }) => {
    throw createNetworkError(message);
  };
  const headers = getAuthHeaders();
  const response = await fetch(path, { headers, signal }).catch(throwNetworkError);
  if (!response.ok) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read().catch(throwNetworkError)).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

// This uses XMLHttpRequest because fetch does not report upload progress.
function sendXhr(method, path, { query = {}, file, signal, onProgress, onUploadEnd }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    const queryString = String(new URLSearchParams(query));
    xhr.open(method, queryString ? `${path}?${queryString}` : path);
    xhr.responseType = "blob";
    for (const header of Object.entries(getAuthHeaders())) xhr.setRequestHeader(...header);
    xhr.onprogress = xhr.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    xhr.upload.onload = onUploadEnd;
    const getHeader = (name) => xhr.getResponseHeader(name);
    xhr.onload = () => resolve({ status: xhr.status, body: xhr.response, getHeader });
    xhr.onerror = async () => reject(createNetworkError(await diagnoseNetworkError(file)));
    xhr.onabort = () => reject(signal?.reason ?? new DOMException("aborted", "AbortError"));
    signal?.addEventListener("abort", () => xhr.abort());
    const formData = file ? new FormData() : null;
    formData?.append("file", file);
    xhr.send(formData);
  });
}

const createNetworkError = (message) => Object.assign(new Error(message), { isNetworkError: true });

/** Browsers report an unreadable `file` and an unreachable server as the same network error. */
async function diagnoseNetworkError(file) {
  try {
    await file?.slice(0, 1).arrayBuffer();
    return "the server did not respond. Check that it is running";
  } catch {
    return "it is a directory, or it changed after it was selected. Select the file again";
  }
}

async function createHttpError({ status, body, getHeader }) {
  let message = `the server or a proxy responded with status ${status}`;
  if (status === 401) {
    message = "this server requires an API key";
  } else if (getHeader("Content-Type") === "application/problem+json") {
    message = JSON.parse(await body.text()).detail;
  }
  return Object.assign(new Error(message), { status });
}
