// The page's state and the values derived from it. An "item" is a mark, which has a `kind`, or a detection.

import { findBestMatch } from "./boxes.js";
import { hasClassId, isSameMark, NO_ANNOTATIONS } from "./operations.js";

export const state = {
  overview: null, // The image list, the model and the default paths.
  project: null, // Classes and annotations.
  images: [], // In display order.
  isRanked: false,
  imageIndex: 0,
  image: null, // { url, width, height } of the current image, once it has loaded.
  detections: [],
  prompts: { thresholds: {}, text_names: [], opened_names: [], missing_image_ids: [], bank: null },
  activeClassId: null,
  selectedItem: null,
  thresholdPreview: null, // { classId, threshold } while a slider is dragged.
  isDetecting: false,
  hasMissingMasks: false,
  areBoxesHidden: false,
  imageError: null,
  detectionError: null,
  saveError: null,
  storeError: null,
  maskError: null,
};

const listeners = [];
export const subscribe = (listener) => listeners.push(listener);

export function updateState(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

export const getImageId = () => state.images[state.imageIndex].id;
export const getAnnotations = (imageId = getImageId()) => state.project.annotations[imageId] ?? NO_ANNOTATIONS;
export const getClasses = (status = "active") => state.project.classes.filter((item) => (item.status ?? "active") === status);
export const findClassById = (id) => getClasses().find((definition) => hasClassId(definition, id));
export const findClassByName = (name) => getClasses().find((definition) => definition.name === name);
export const getActiveClass = () => findClassById(state.activeClassId) ?? getClasses()[0];
export const getItemClass = (item) => (item.kind ? findClassById(item.class_id) : findClassByName(item.name));
export const supportsPromptKind = (kind) => state.overview.model.prompt_kinds.includes(kind);
export const hasPrompts = () => Boolean(state.prompts.bank || state.prompts.text_names.length);
export const getLoadError = () => state.imageError ?? state.detectionError;
export const isLoading = () => state.isDetecting || !(state.image || state.imageError);

// A removed class keeps its color, so no other class changes color. No `definition` gives the first color.
export function getClassColor(definition) {
  const { palette } = state.overview;
  const index = state.project.classes.filter(({ status }) => status !== "discarded").indexOf(definition);
  return palette[Math.max(0, index) % palette.length];
}

// Returns null for a class that has no prompt and no threshold from the user.
export function getThreshold(definition) {
  if (state.thresholdPreview?.classId === definition.id) return state.thresholdPreview.threshold;
  const { thresholds } = state.prompts;
  const defaultThreshold = Object.hasOwn(thresholds, definition.name) ? thresholds[definition.name] : null;
  return definition.threshold ?? defaultThreshold;
}

// Omits "removed" marks and the marks of removed classes.
export function getVisibleMarks(imageId) {
  return getAnnotations(imageId).marks.filter((mark) => mark.kind === "not" || getItemClass(mark));
}

// The marks on images whose files no longer exist. They are kept, in case the files return, but are not used.
export function getMissingMarks() {
  return state.prompts.missing_image_ids.flatMap((imageId) => getVisibleMarks(imageId).map((mark) => ({ imageId, mark })));
}

// The detections that reach their class's threshold, including those that a mark overrides.
export function getConfidentDetections() {
  const thresholds = new Map(getClasses().map((definition) => [definition.name, getThreshold(definition)]));
  return state.detections.filter((detection) => detection.score >= (thresholds.get(detection.name) ?? Infinity));
}

export function getSuggestions() {
  return getAnnotations().done ? [] : getConfidentDetections().filter((detection) => !detection.overridden);
}

// Returns the displayed item for the same object as `item`, which may be from an earlier state, or null.
export function findCurrentItem(item) {
  if (!item) return null;
  if (item.kind) return getVisibleMarks().find((mark) => isSameMark(mark, item)) ?? null;
  return findBestMatch(getSuggestions(), item.box);
}

export const getExportedItems = () => [...getVisibleMarks().filter(getItemClass), ...getSuggestions()];
