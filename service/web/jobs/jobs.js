// The actions of the reconstruction tab: submitting, opening, cancelling and deleting jobs.

import { bindExclusiveAction, bindFilePicker, getElement, saveBlob } from "../dom.js";
import { requestJson, sendRequest } from "../io/api.js";
import { clearErrors, reportErrors, trackTransfer } from "../panels/activity.js";
import { bindForm, buildForm, getQueryParameters } from "../panels/options.js";
import { getState } from "../store.js";
import {
  fetchResultFile, removeJob, getJobPath, listOlderJobs, monitorSelection, selectJob, storeJob,
} from "./sync.js";

const optionsForm = getElement("capture-options");

// The server does not store filenames, so local storage holds those of this browser's uploads.
const getStorageKey = (jobId) => `echosweep job ${jobId}`;
export const getJobName = (jobId) => localStorage.getItem(getStorageKey(jobId)) ?? `Job ${jobId}`;

bindForm(optionsForm, "captureOptions");
bindFilePicker(getElement("choose-capture"), getElement("capture-file"), submitFiles);
optionsForm.onsubmit = (event) => event.preventDefault();
getElement("older-jobs").onclick = () => reportErrors("list the jobs", listOlderJobs);

bindExclusiveAction(getElement("sample-capture"), () =>
  reportErrors("fetch the sample", async () => {
    const fetchSample = (transferOptions) => sendRequest("GET", "sample/capture", transferOptions);
    const { body } = await trackTransfer("Simulating a capture", fetchSample);
    await submitFiles([new File([body], "sample.npz")]);
  }),
);

bindExclusiveAction(getElement("cancel-job"), () =>
  reportErrors("cancel the job", async () => {
    clearErrors();
    storeJob(await requestJson("POST", `${getJobPath(getState().selectedJobId)}/cancel`));
    getElement("delete-job").focus(); // The cancel button is now hidden.
  }),
);

bindExclusiveAction(getElement("delete-job"), () =>
  reportErrors("delete the job", async () => {
    const jobId = getState().selectedJobId;
    if (!confirm(`Delete ${getJobName(jobId)} and its results from the server?`)) return;
    clearErrors();
    await deleteJob(jobId);
    getElement("choose-capture").focus();
  }),
);

export async function initialiseJobs() {
  buildForm(optionsForm, Object.values(await getQueryParameters("/reconstruct")));
}

export function openJob(jobId) {
  clearErrors();
  const { selectedJobId, scene } = getState();
  if (jobId === selectedJobId && scene) return;
  selectJob(jobId);
  if (jobId === selectedJobId) monitorSelection(); // This retries after an error.
}

export async function submitFiles(files) {
  clearErrors();
  const query = getState().captureOptions;
  for (const file of files) {
    await reportErrors(`reconstruct ${file.name}`, () =>
      trackTransfer(`Uploading ${file.name}`, (options) => submitFile(file, query, options)),
    );
  }
}

/** Once the upload is complete, an abort cannot prevent the job, so Stop deletes it instead. */
async function submitFile(file, query, { signal, onProgress }) {
  const uploadController = new AbortController();
  const abortUpload = () => uploadController.abort();
  signal.addEventListener("abort", abortUpload);
  const job = await requestJson("POST", "reconstruct", {
    query,
    file,
    signal: uploadController.signal,
    onProgress,
    onUploadEnd: () => signal.removeEventListener("abort", abortUpload),
  });
  if (signal.aborted) return deleteJob(job.id);
  localStorage.setItem(getStorageKey(job.id), file.name);
  storeJob(job);
  selectJob(job.id);
}

async function deleteJob(jobId) {
  await sendRequest("DELETE", getJobPath(jobId));
  localStorage.removeItem(getStorageKey(jobId));
  removeJob(jobId);
}

export function downloadResultFile(jobId, filename) {
  clearErrors();
  const fetchFile = (transferOptions) => fetchResultFile(jobId, filename, transferOptions);
  return reportErrors(`download ${filename}`, async () =>
    saveBlob(await trackTransfer(`Downloading ${filename}`, fetchFile), filename),
  );
}
