// The actions of the segmentation tab: labelling a cloud and downloading the result.

import {
  bindExclusiveAction, bindFilePicker, formatDuration, formatPointCount, getElement, saveBlob,
} from "../dom.js";
import { requestJson, sendRequest } from "../io/api.js";
import { readPly } from "../io/ply.js";
import { getState, subscribe, updateState } from "../store.js";
import { clearErrors, reportErrors, showError, trackTransfer } from "./activity.js";
import { bindForm, buildForm, formatOptions, getQueryParameters } from "./options.js";

const optionsForm = getElement("cloud-options");
const downloadForm = getElement("cloud-download");
let requestController = null;

bindForm(optionsForm, "cloudOptions");
bindFilePicker(getElement("choose-cloud"), getElement("cloud-file"), labelFiles);
bindExclusiveAction(getElement("sample"), () =>
  reportErrors("fetch the sample", async () => {
    const { body } = await sendRequest("GET", "sample");
    await labelFile(new File([body], "sample.bin"));
  }),
);
subscribe(["cloudFile"], ({ cloudFile }) => (getElement("relabel").disabled = !cloudFile));

optionsForm.onsubmit = (event) => {
  event.preventDefault();
  labelFile(getState().cloudFile);
};

downloadForm.onsubmit = (event) => {
  event.preventDefault();
  downloadResult(getState().cloudResult, downloadForm.elements.output.value);
};

export async function initialiseLabelling() {
  const { model, votes, output, logits, ...sensorParameters } =
    await getQueryParameters("/segment");
  const outputOptions = output.schema.enum.map((name) => new Option(`.${name}`, name));
  downloadForm.elements.output.replaceChildren(...outputOptions);
  downloadForm.elements.output.value = "ply";
  await reportErrors("list the models", async () => {
    const listing = await requestJson("GET", "models");
    model.schema = { enum: listing.models.map(({ name }) => name), default: listing.default };
    model.description = "The served model that labels the cloud.";
  });
  if (!model.schema.enum) {
    document.addEventListener("apikeychange", initialiseLabelling, { once: true });
  }
  buildForm(optionsForm, [model, votes, ...Object.values(sensorParameters)]);
}

export function labelFiles(files) {
  if (files.length === 1) return labelFile(files[0]);
  showError("The viewer shows one cloud at a time. To label several, use `echosweep segment`");
}

function labelFile(file) {
  updateState({ errors: [], cloudFile: file });
  requestController?.abort();
  requestController = new AbortController();
  const runTask = (transferOptions) => segmentFile(file, getState().cloudOptions, transferOptions);
  return reportErrors(`label ${file.name}`, () =>
    trackTransfer(`Labelling ${file.name}`, runTask, requestController),
  );
}

async function segmentFile(file, options, transferOptions) {
  const startTime = performance.now();
  const query = { ...options, output: "ply" };
  const response = await sendRequest("POST", "segment", { query, file, ...transferOptions });
  const { body, getHeader } = response;
  const elapsedSeconds = (performance.now() - startTime) / 1000;
  const [modelName, digest] = [getHeader("X-Model"), getHeader("X-Model-Digest")];
  const [ply, { models }] = await Promise.all([readPly(body), requestJson("GET", "models")]);
  const model = models.find((candidate) => candidate.digest === digest);
  if (!model) throw new Error(`the model ${modelName} was replaced during the request. Try again`);
  transferOptions.signal.throwIfAborted();

  const summary = [
    formatPointCount(ply.rowCount),
    `labelled by ${modelName} in ${formatDuration(elapsedSeconds)}`,
    ...formatOptions(options),
  ].join(", ");
  const cloudResult = {
    file,
    body,
    // Pinning the digest keeps a later download consistent with the displayed labels.
    options: { ...options, model: `${modelName}@${digest}` },
    ply,
    classes: model.classes,
    classIndices: readClassIndices(ply, model.classes),
    up: JSON.parse(getHeader("X-Input-Frame")).up ?? "z",
    summary,
  };
  const isNewFile = getState().cloudResult?.file !== file;
  updateState({
    cloudResult,
    cloudWarnings: readWarnings(response),
    ...(isNewFile && { hiddenClassNames: new Set() }),
  });
}

/** Returns each point's index into `classes`, or -1 for an invalid point. */
function readClassIndices(ply, classes) {
  const [getLabel, getConfidence] = ["label", "confidence"].map(ply.getColumn);
  const indexByRawId = new Map(classes.map((category, index) => [category.raw_id, index]));
  // Invalid points are identified by confidence 0, because their label, 0, can be a class's raw id.
  return Int16Array.from({ length: ply.rowCount }, (_, row) =>
    getConfidence(row) > 0 ? indexByRawId.get(getLabel(row)) : -1,
  );
}

const readWarnings = ({ getHeader }) => JSON.parse(getHeader("X-Warnings") ?? "[]");

function downloadResult(result, outputFormat) {
  const { file, body, options } = result;
  clearErrors();
  // SemanticKITTI's tools need a .label file to have its scan's stem. Other formats get a suffix,
  // so that the download cannot have the input's name.
  const stem = file.name.replace(/\.[^.]*$/, "");
  const filename = `${stem}${outputFormat === "label" ? "" : "-labelled"}.${outputFormat}`;
  if (outputFormat === "ply") return saveBlob(body, filename);
  const query = { ...options, output: outputFormat };
  return reportErrors(`create ${filename}`, () =>
    trackTransfer(`Creating ${filename}`, async (transferOptions) => {
      const response = await sendRequest("POST", "segment", { query, file, ...transferOptions });
      if (getState().cloudResult === result) updateState({ cloudWarnings: readWarnings(response) });
      saveBlob(response.body, filename);
    }),
  );
}
