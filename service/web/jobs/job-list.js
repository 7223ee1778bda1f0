// The view of the tenant's jobs. Rows are updated in place, which preserves the keyboard focus.

import { createElement, formatPercentage, getElement, setText } from "../dom.js";
import { subscribe } from "../store.js";
import { getJobName, openJob } from "./jobs.js";

const rows = new Map(); // by job id

function createRow(job) {
  const dateOptions = { dateStyle: "medium", timeStyle: "short" };
  const dateText = new Date(job.created_at).toLocaleString([], dateOptions);
  const nameLabel = createElement("span", { className: "name" });
  const statusLabel = createElement("span");
  const dateLabel = createElement("span", { className: "muted" }, dateText);
  const onclick = () => openJob(job.id);
  const button = createElement("button", { onclick }, nameLabel, statusLabel, dateLabel);
  return { item: createElement("li", {}, button), button, nameLabel, statusLabel };
}

function renderJobList({ jobs, hasListedJobs, hasOlderJobs, selectedJobId }) {
  const list = getElement("jobs");
  for (const [jobId, { item }] of rows) {
    if (jobs.some((job) => job.id === jobId)) continue;
    item.remove();
    rows.delete(jobId);
  }
  jobs.forEach((job, index) => {
    if (!rows.has(job.id)) rows.set(job.id, createRow(job));
    const { item, button, nameLabel, statusLabel } = rows.get(job.id);
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
    button.ariaCurrent = job.id === selectedJobId;
    statusLabel.className = job.status;
    setText(nameLabel, getJobName(job.id));
    setText(statusLabel, job.status === "running" ? formatPercentage(job.progress) : job.status);
  });
  getElement("no-jobs").hidden = !hasListedJobs || jobs.length > 0;
  getElement("older-jobs").hidden = !hasOlderJobs;
}

subscribe(["jobs", "hasListedJobs", "hasOlderJobs", "selectedJobId"], renderJobList);
