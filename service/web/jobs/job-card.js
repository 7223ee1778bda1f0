// The view of the selected job: its status, progress and result files.

import {
  createElement, createSentence, formatCount, formatDuration, formatPercentage, getElement,
  setText, showWarnings,
} from "../dom.js";
import { subscribe } from "../store.js";
import { downloadResultFile, getJobName } from "./jobs.js";
import { findJob, hasEnded } from "./sync.js";

const STAGE_LABELS = {
  queued: "Waiting for a worker",
  calibrating: "Estimating the impulse response",
  echoes: "Detecting echoes",
  fitting: "Fitting the scene",
  rendering: "Rendering both layers",
  writing: "Writing the results",
};
let renderedJob = null;

const getStageLabel = (job) => STAGE_LABELS[job.stage] ?? "Starting";

function renderCard({ selectedJobId }) {
  const job = findJob(selectedJobId);
  getElement("job").hidden = !job;
  if (!job || job === renderedJob) return;
  renderedJob = job;
  setText(getElement("job-name"), getJobName(job.id));
  setText(getElement("job-id"), job.id);
  setSentence(getElement("job-status"), formatStatus(job));
  getElement("job-status").className = job.status;
  showWarnings(getElement("job-warnings"), job.warnings);
  const createFileItem = (filename) => {
    const onclick = () => downloadResultFile(job.id, filename);
    const button = createElement("button", { className: "text-button", onclick }, filename);
    return createElement("li", {}, button);
  };
  getElement("job-files").replaceChildren(...job.files.map(createFileItem));
  getElement("cancel-job").hidden = hasEnded(job);
}

/** Skips identical text, because a screen reader announces a live region on every write. */
function setSentence(element, text) {
  const replacement = createElement("span", {}, ...createSentence(text));
  if (element.textContent !== replacement.textContent) element.replaceChildren(replacement);
}

function renderProgress({ selectedJobId, scene, hasSceneError, isReconnecting }) {
  const job = findJob(selectedJobId);
  const isShown = !scene && Boolean(job || isReconnecting);
  getElement("job-progress").hidden = !isShown;
  getElement("capture-empty").hidden = isShown || Boolean(scene);
  if (!isShown) return;
  if (isReconnecting) showProgress("Waiting for the server to respond…", NaN);
  else if (hasSceneError) showProgress("The result could not be shown.");
  else if (job.status === "succeeded") showProgress("Loading the result…", NaN);
  else if (hasEnded(job)) showProgress(formatStatus(job));
  else if (job.status === "queued") showProgress(formatStatus(job), NaN);
  else showProgress(formatStatus(job), job.progress, formatProgress(job));
}

/** The bar is hidden if `fraction` is undefined, and indeterminate if it is NaN. */
function showProgress(title, fraction, details = "") {
  const [heading, progressBar, paragraph] = getElement("job-progress").children;
  setSentence(heading, title);
  paragraph.textContent = details;
  progressBar.hidden = fraction === undefined;
  if (fraction >= 0) progressBar.value = fraction;
  else progressBar.removeAttribute("value");
}

function formatStatus(job) {
  if (job.status === "failed") return `The job failed: ${job.error}`;
  if (job.status === "cancelled") return "The job was cancelled.";
  if (job.status !== "succeeded") return `${getStageLabel(job)}…`;
  const elapsedSeconds = (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  const expiryDate = new Date(job.expires_at).toLocaleDateString([], { dateStyle: "medium" });
  return `Finished in ${formatDuration(elapsedSeconds)}. Expires on ${expiryDate}.`;
}

function formatProgress(job) {
  const fields = [formatPercentage(job.progress)];
  if (job.steps) fields.push(`step ${formatCount(job.step)} of ${formatCount(job.steps)}`);
  if (job.seconds_left !== null) fields.push(`about ${formatDuration(job.seconds_left)} remaining`);
  if (job.resumed_from_step) fields.push(`resumed from step ${formatCount(job.resumed_from_step)}`);
  return fields.join(", ");
}

subscribe(["jobs", "selectedJobId"], renderCard);
subscribe(["jobs", "selectedJobId", "scene", "hasSceneError", "isReconnecting"], renderProgress);
