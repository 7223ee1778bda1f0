// The entry point: tab selection, routing by URL fragment, and drag and drop.

import { getElement } from "./dom.js";
import "./jobs/job-card.js";
import "./jobs/job-list.js";
import { initialiseJobs, openJob, submitFiles } from "./jobs/jobs.js";
import "./jobs/scene.js";
import { reportErrors } from "./panels/activity.js";
import "./panels/cloud-view.js";
import { initialiseLabelling, labelFiles } from "./panels/labelling.js";
import { getQueryParameters } from "./panels/options.js";
import { getState, subscribe, updateState } from "./store.js";

const FILE_HANDLERS = { segment: labelFiles, reconstruct: submitFiles };
const TAB_NAMES = Object.keys(FILE_HANDLERS);
const CAPTURE_EXTENSIONS = ["npz", "h5", "hdf5"];

const showTab = (name) => updateState({ activeTab: name });

function renderTabs({ activeTab, selectedJobId }) {
  for (const name of TAB_NAMES) {
    const isSelected = name === activeTab;
    getElement(name).hidden = !isSelected;
    const attributes = { ariaSelected: isSelected, tabIndex: isSelected ? 0 : -1 };
    Object.assign(getElement(`${name}-tab`), attributes);
  }
  const jobId = activeTab === "reconstruct" && selectedJobId;
  history.replaceState(null, "", jobId ? `#${activeTab}/${jobId}` : `#${activeTab}`);
}

function applyUrlFragment() {
  const [tabName, jobId] = location.hash.slice(1).split("/");
  showTab(tabName === "reconstruct" ? tabName : "segment");
  if (tabName === "reconstruct" && jobId) openJob(jobId);
}

for (const name of TAB_NAMES) {
  const tab = getElement(`${name}-tab`);
  tab.onclick = () => showTab(name);
  tab.onkeydown = (event) => {
    if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
    const otherTab = tab.nextElementSibling ?? tab.previousElementSibling;
    otherTab.focus();
    otherTab.click();
  };
}

document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = async (event) => {
  const files = [...event.dataTransfer.files];
  document.body.classList.remove("dragging");
  if (!files.length) return;
  event.preventDefault();
  const extension = files[0].name.split(".").pop().toLowerCase();
  const cloudExtensions = await getQueryParameters("/segment").then(
    ({ format }) => format.schema.enum,
    () => [],
  );
  if (CAPTURE_EXTENSIONS.includes(extension)) showTab("reconstruct");
  if (cloudExtensions.includes(extension)) showTab("segment");
  FILE_HANDLERS[getState().activeTab](files);
};

window.onhashchange = applyUrlFragment;
applyUrlFragment();
subscribe(["activeTab", "selectedJobId"], renderTabs);
reportErrors("load the options", () => Promise.all([initialiseJobs(), initialiseLabelling()]));
