// The page's state. Actions replace top-level values with `updateState`, and never mutate them.
// Views subscribe to the keys that they render.

/** The state that belongs to one tenant, and is discarded when the API key changes. */
export const INITIAL_TENANT_STATE = Object.freeze({
  cloudResult: null, // {file, body, options, ply, classes, up, summary}
  cloudWarnings: [],
  jobs: [], // the listed jobs and the selected one, newest first
  hasListedJobs: false,
  hasOlderJobs: false,
  selectedJobId: null,
  isReconnecting: false, // whether the selected job's requests are being retried
  scene: null, // {arrays, previewBlob, clouds} of the selected job
  hasSceneError: false,
});

const darkThemeQuery = matchMedia("(prefers-color-scheme: dark)");
const subscriptions = [];
let state = {
  ...INITIAL_TENANT_STATE,
  theme: darkThemeQuery.matches ? "dark" : "light",
  activeTab: null,
  errors: [],
  transfers: [], // {controller, label, fraction}
  cloudOptions: {},
  captureOptions: {},
  cloudFile: null, // the last selected file, even if the server rejected it
  hiddenClassNames: new Set(),
  colourBy: "class",
  minConfidence: 0,
  scenePane: "cloud",
  sceneLayer: "hidden",
};

export const getState = () => state;

export function updateState(changes) {
  state = { ...state, ...changes };
  for (const subscription of subscriptions) {
    const { keys, listener, lastState } = subscription;
    if (keys.every((key) => state[key] === lastState[key])) continue;
    subscription.lastState = state;
    listener(state);
  }
}

/** Calls `listener(state)` now, and after each update that changes one of `keys`. */
export function subscribe(keys, listener) {
  subscriptions.push({ keys, listener, lastState: state });
  listener(state);
}

darkThemeQuery.onchange = ({ matches }) => updateState({ theme: matches ? "dark" : "light" });
