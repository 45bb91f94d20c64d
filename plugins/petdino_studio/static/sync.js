// Synchronization with the server. The page shows the server's project with its own unsaved operations applied.

import { getJson, postJson, sendRequest, setProjectId } from "./api.js";
import { applyOperations } from "./operations.js";
import { findCurrentItem, getImageId, state, updateState } from "./state.js";

const POLL_INTERVAL_MS = 1000;
let savedProject = null;
const pendingOperations = [];
let latestSave = null;
let needsReload = false; // A request for the image or its detections did not reach this project's server.

// Returns a function that runs `task` serially, merging the calls made during a run into one further run.
// `task` receives a function that tells whether a further run is due.
function coalesceCalls(task) {
  let promise = null;
  let isPending = false;
  async function runUntilIdle() {
    while (isPending) {
      isPending = false;
      await task(() => isPending);
    }
    promise = null;
  }
  return () => {
    isPending = true;
    promise ??= runUntilIdle();
    return promise;
  };
}

export async function loadOverview() {
  const { project, ...overview } = await getJson("overview");
  setProjectId(overview.project_id);
  savedProject = project;
  const imageIndex = Math.max(0, overview.images.findIndex(({ id }) => `#${id}` === location.hash));
  updateState({ overview, images: overview.images, project, imageIndex });
  // Polling is also the retry of failed requests, so their rate is constant.
  setInterval(() => (document.hidden && isSaved()) || synchronizeProject(), POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", synchronizeProject);
}

export const isSaved = () => !pendingOperations.length;

function showProject(project, stateChanges) {
  Object.assign(state, { project }, stateChanges);
  updateState({ selectedItem: findCurrentItem(state.selectedItem) });
}

export function submitOperations(operations, stateChanges) {
  for (const operation of operations) pendingOperations.push(operation);
  showProject(applyOperations(state.project, operations), stateChanges);
  latestSave = synchronizeProject();
}

function describeSyncError({ status, message }) {
  if (status !== 403 && status !== 409) return message;
  return "Another studio is at this address. This page keeps its edits, and saves them when its own studio is back.";
}

// Sends the pending operations, and receives other tabs' edits.
export const synchronizeProject = coalesceCalls(async () => {
  const operations = [...pendingOperations];
  let response;
  try {
    response = await postJson("operations", { operations, revision: savedProject.revision });
  } catch (error) {
    needsReload = true;
    return updateState({ saveError: describeSyncError(error) });
  }
  const { project, has_remote_edits: hasRemoteEdits, store_error: storeError } = response;
  const isOutdated = hasRemoteEdits || needsReload;
  if (!operations.length && !isOutdated && storeError === state.storeError) return;
  pendingOperations.splice(0, operations.length);
  const annotations = project.is_partial ? { ...savedProject.annotations, ...project.annotations } : project.annotations;
  savedProject = { ...project, annotations };
  needsReload = false;
  showProject(applyOperations(savedProject, pendingOperations), { saveError: null, storeError });
  if (isOutdated) showImage(state.imageIndex);
});

const fetchDetections = coalesceCalls(async (isStale) => {
  await latestSave;
  if (state.saveError) return;
  const neighbours = [state.images[state.imageIndex + 1], state.images[state.imageIndex - 1]].filter(Boolean);
  const parameters = neighbours.map(({ id }) => ["neighbours", id]);
  try {
    const { detections, prompts, error } = await getJson(`images/${getImageId()}/detections`, parameters);
    if (isStale()) return;
    Object.assign(state, { detections, prompts });
    updateState({ selectedItem: findCurrentItem(state.selectedItem), isDetecting: false, detectionError: error });
  } catch (error) {
    if (!isStale()) updateState({ detections: [], isDetecting: false, detectionError: error.message });
    needsReload ||= error.status === 0;
  }
});

export function refreshDetections() {
  updateState({ isDetecting: true });
  return fetchDetections();
}

const fetchImage = coalesceCalls(async (isStale) => {
  try {
    const response = await sendRequest(`images/${getImageId()}/full`);
    const [width, height] = response.headers.get("X-Size").split("x").map(Number);
    const blob = await response.blob();
    if (!isStale()) updateState({ image: { url: URL.createObjectURL(blob), width, height }, imageError: null });
  } catch (error) {
    if (!isStale()) updateState({ imageError: error.message });
    needsReload ||= error.status === 0;
  }
});

export function showImage(imageIndex) {
  if (!(imageIndex in state.images)) return;
  if (imageIndex !== state.imageIndex) {
    URL.revokeObjectURL(state.image?.url);
    updateState({ imageIndex, image: null, detections: [], selectedItem: null, imageError: null, detectionError: null });
  }
  history.replaceState(null, "", `#${getImageId()}`);
  if (!state.image) fetchImage();
  refreshDetections();
}

export const showImageById = (imageId) => showImage(state.images.findIndex(({ id }) => id === imageId));
