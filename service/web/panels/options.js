// Forms for a route's query parameters, generated from the server's OpenAPI document.

import { createElement, createSentence } from "../dom.js";
import { requestJson } from "../io/api.js";
import { subscribe, updateState } from "../store.js";

const openApiDocument = requestJson("GET", "openapi.json");

/** Resolves to the OpenAPI query parameters of `POST path`, by name. */
export async function getQueryParameters(path) {
  const { parameters } = (await openApiDocument).paths[path].post;
  const queryParameters = parameters.filter((parameter) => parameter.in === "query");
  return Object.fromEntries(queryParameters.map((parameter) => [parameter.name, parameter]));
}

export function buildForm(form, parameters) {
  const fields = parameters.map((parameter) => createField(form.id, parameter));
  form.firstElementChild.replaceChildren(...fields);
  form.dispatchEvent(new Event("input"));
}

export const formatOptions = (options) => Object.entries(options).map((entry) => entry.join("="));

/** Stores the form's values under `stateKey`, and lists them below it, even if it is collapsed. */
export function bindForm(form, stateKey) {
  const notice = form.closest("details").nextElementSibling;
  form.oninput = () => updateState({ [stateKey]: readForm(form) });
  notice.querySelector("button").onclick = () => {
    form.reset();
    form.previousElementSibling.focus(); // This button is about to be hidden.
    updateState({ [stateKey]: {} });
  };
  subscribe([stateKey], (state) => {
    const options = formatOptions(state[stateKey]);
    notice.hidden = !options.length;
    notice.querySelector("span").textContent = `Options in use: ${options.join(", ")}`;
  });
}

/** Returns the non-empty fields, so that the server applies its defaults to the others. */
function readForm(form) {
  const entries = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(entries.filter(([, value]) => value));
}

function createField(idPrefix, { name, description, schema }) {
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  const defaultText = String(schema.default ?? "default");
  const otherOptions = choices
    ?.filter((choice) => String(choice) !== defaultText)
    .map((choice) => new Option(choice));
  const input = choices
    ? createElement("select", { name }, new Option(defaultText, ""), ...otherOptions)
    : createElement("input", { name, type: "text", placeholder: defaultText, spellcheck: false });
  const helpProperties = { id: `${idPrefix}-${name}`, className: "muted" };
  const help = createElement("p", helpProperties, ...createSentence(description ?? name));
  input.setAttribute("aria-describedby", help.id);
  return createElement("div", {}, createElement("label", {}, name, input), help);
}
