// Synchronises the store with the server: the job list by polling, the selected job by events.

import { requestJson, sendRequest, streamEvents } from "../io/api.js";
import { readNpz } from "../io/npz.js";
import { readPly } from "../io/ply.js";
import { reportErrors } from "../panels/activity.js";
import { getApiKey } from "../panels/api-key.js";
import { getState, subscribe, updateState } from "../store.js";

const POLL_INTERVAL_MS = 5000;
const RETRY_DELAY_MS = 2000;
const PAGE_SIZE = 20;
const ARRAY_NAMES = ["foreground", "hidden", "hidden_support", "echo_state", "poses"];
let pageCount = 1;
let revision = 0; // incremented when a job is added or removed locally
let selectionController = null;

export const hasEnded = (job) => !["queued", "running"].includes(job.status);
export const getJobPath = (jobId) => `reconstruct/${encodeURIComponent(jobId)}`;
export const findJob = (jobId) => getState().jobs.find((job) => job.id === jobId);

/** A late response must not undo a terminal status. */
function selectLatest(job) {
  const storedJob = findJob(job.id);
  return storedJob && hasEnded(storedJob) ? storedJob : job;
}

// Job ids sort by creation time.
const sortJobs = (jobs) => jobs.toSorted((a, b) => (a.id < b.id ? 1 : -1));

export function storeJob(job) {
  if (!findJob(job.id)) revision++;
  const otherJobs = getState().jobs.filter(({ id }) => id !== job.id);
  updateState({ jobs: sortJobs([...otherJobs, selectLatest(job)]) });
}

export function removeJob(jobId) {
  revision++;
  if (getState().selectedJobId === jobId) selectJob(null);
  updateState({ jobs: getState().jobs.filter(({ id }) => id !== jobId) });
}

export function selectJob(jobId) {
  updateState({ selectedJobId: jobId, scene: null, hasSceneError: false, isReconnecting: false });
}

export async function refreshJobs(requestOptions = {}) {
  const [initialRevision, apiKey] = [revision, getApiKey()];
  const jobs = [];
  let cursor = null;
  for (let pageIndex = 0; pageIndex < pageCount && (cursor || !pageIndex); pageIndex++) {
    const query = { limit: PAGE_SIZE, ...(cursor && { cursor }) };
    const page = await requestJson("GET", "reconstruct", { query, ...requestOptions });
    jobs.push(...page.jobs);
    cursor = page.next;
  }
  const isStale = initialRevision !== revision || apiKey !== getApiKey();
  if (isStale) return refreshJobs(requestOptions);
  const selectedJob = findJob(getState().selectedJobId);
  if (selectedJob && !jobs.some(({ id }) => id === selectedJob.id)) {
    const isOnLaterPage = cursor && selectedJob.id < cursor;
    if (isOnLaterPage) jobs.push(selectedJob);
    else selectJob(null); // It was deleted elsewhere, or has expired.
  }
  const hasOlderJobs = Boolean(cursor);
  updateState({ jobs: sortJobs(jobs.map(selectLatest)), hasListedJobs: true, hasOlderJobs });
}

export function listOlderJobs() {
  pageCount++;
  return refreshJobs();
}

export async function fetchResultFile(jobId, filename, options) {
  return (await sendRequest("GET", `${getJobPath(jobId)}/files/${filename}`, options)).body;
}

/** Restarts the monitoring of the selected job, and stops that of the previous one. */
export function monitorSelection() {
  selectionController?.abort();
  selectionController = new AbortController();
  const { signal } = selectionController;
  const jobId = getState().selectedJobId;
  if (jobId) reportErrors("open the job", () => monitorJob(jobId, signal));
}

/** Retries network errors and 5xx at every step, because jobs survive a server's restart. */
async function monitorJob(jobId, signal) {
  for (;;) {
    try {
      const job = await streamJobUpdates(jobId, signal);
      if (job.status === "succeeded") await loadScene(jobId, signal);
      if (hasEnded(job)) return;
    } catch (error) {
      signal.throwIfAborted();
      if (!(error.isNetworkError || error.status >= 500)) {
        if (findJob(jobId)?.status === "succeeded") updateState({ hasSceneError: true });
        if (error.status === 404 && !findJob(jobId)?.files.length) removeJob(jobId);
        throw error;
      }
      updateState({ isReconnecting: true });
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  }
}

/** Stores the job's updates until it ends or its event stream closes. */
async function streamJobUpdates(jobId, signal) {
  function applyUpdate(job) {
    signal.throwIfAborted();
    updateState({ isReconnecting: false });
    storeJob(job);
    return job;
  }
  const path = getJobPath(jobId);
  let job = applyUpdate(await requestJson("GET", path, { signal }));
  if (hasEnded(job)) return job;
  for await (const update of streamEvents(`${path}/events`, signal)) job = applyUpdate(update);
  return job;
}

async function loadScene(jobId, signal) {
  const fetchFile = (filename) => fetchResultFile(jobId, filename, { signal });
  const [arrays, previewBlob, ...clouds] = await Promise.all([
    fetchFile("depth.npz").then((blob) => readNpz(blob, ARRAY_NAMES)),
    fetchFile("preview.png"),
    fetchFile("foreground.ply").then(readPly),
    fetchFile("hidden.ply").then(readPly),
  ]);
  signal.throwIfAborted();
  updateState({ scene: { arrays, previewBlob, clouds } });
}

/** A failed poll shows no error and no key dialog. The next one retries. */
async function pollJobs() {
  if (getState().activeTab !== "reconstruct" || document.hidden) return;
  await refreshJobs({ isBackground: true }).catch(() => {});
}

async function pollForever() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    await pollJobs();
  }
}

subscribe(["selectedJobId"], monitorSelection);
subscribe(["activeTab"], ({ activeTab }) => {
  if (activeTab === "reconstruct") reportErrors("list the jobs", refreshJobs);
});
for (const type of ["visibilitychange", "apikeychange"]) document.addEventListener(type, pollJobs);
pollForever();
