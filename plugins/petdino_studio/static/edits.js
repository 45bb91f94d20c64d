// The user's edits to the project. Each is a list of operations, and one undo step.

import { enqueueAction } from "./action-queue.js";
import { findBestMatch } from "./boxes.js";
import { clamp } from "./dom.js";
import { invertOperations, isSameMark } from "./operations.js";
import {
  findClassByName, getActiveClass, getAnnotations, getImageId, getItemClass, getLoadError, getMissingMarks,
  getSuggestions, getThreshold, getVisibleMarks, state, supportsPromptKind, updateState,
} from "./state.js";
import { refreshDetections, showImageById, submitOperations } from "./sync.js";

// A step holds only this tab's operations, so undoing it keeps other tabs' edits.
export const undoStack = [];
export const redoStack = [];

export function recordUndoStep(operations) {
  if (!operations.length) return;
  undoStack.push({ operations, imageId: getImageId() });
  redoStack.length = 0;
}

function editProject(operations, stateChanges = {}) {
  recordUndoStep(operations);
  submitOperations(operations, stateChanges);
}

function editAndDetect(operations, stateChanges = { selectedItem: null }) {
  editProject(operations, stateChanges);
  refreshDetections();
}

function revertStep(sourceStack, targetStack) {
  const step = sourceStack.pop();
  if (!step) return;
  const operations = invertOperations(step.operations);
  targetStack.push({ ...step, operations });
  submitOperations(operations, { selectedItem: null });
  showImageById(step.imageId);
}

export const undoEdit = () => enqueueAction(() => revertStep(undoStack, redoStack));
export const redoEdit = () => enqueueAction(() => revertStep(redoStack, undoStack));

// Classes

const createClassOperation = (name) => ({ type: "add_class", class_id: crypto.randomUUID(), name });

export function addClass(name) {
  if (!findClassByName(name)) editProject([createClassOperation(name)]);
  updateState({ activeClassId: findClassByName(name).id, selectedItem: null });
  refreshDetections();
}

export function renameClass({ id, name: previous }, name) {
  const detections = state.detections.map((item) => (item.name === previous ? { ...item, name } : item));
  editAndDetect([{ type: "rename_class", class_id: id, value: name, previous }], { detections });
}

export function removeClass({ id }) {
  editAndDetect([{ type: "set_class_status", class_id: id, value: "removed", previous: "active" }]);
}

export function restoreClass({ id }) {
  editAndDetect([{ type: "set_class_status", class_id: id, value: "active", previous: "removed" }]);
}

export function setThreshold({ id, threshold: previous }, threshold) {
  const value = clamp(Math.round(threshold * 100), 1, 99) / 100;
  editProject([{ type: "set_threshold", class_id: id, value, previous }], { thresholdPreview: null, selectedItem: null });
}

export function adjustThreshold(delta) {
  const definition = getActiveClass();
  if (definition && getThreshold(definition) !== null) setThreshold(definition, getThreshold(definition) + delta);
}

// Activates a class, and assigns the selected box to it.
export function assignClass(definition) {
  if (!definition) return;
  updateState({ activeClassId: definition.id });
  const item = state.selectedItem;
  if (item && getItemClass(item) !== definition) {
    replaceSelection(createMark(item.kind === "example" ? "example" : "accepted", definition.id, item));
  }
}

export const closeBank = () => editAndDetect([{ type: "set_bank", value: null, previous: state.project.bank_key }]);

// Boxes

// With a model that takes no visual prompts, examples and negatives become plain corrections.
const CORRECTION_KINDS = { example: "accepted", not: "removed" };

function createMark(kind, classId, { box, crowd = false }) {
  const correctionKind = CORRECTION_KINDS[kind] ?? kind;
  return {
    kind: supportsPromptKind("visual") ? kind : correctionKind,
    class_id: classId ?? null,
    box: box.map((value) => Math.round(value * 100) / 100),
    crowd,
  };
}

// Returns the operations on the current image. They omit what would change nothing, so that their inverse is exact.
function changeMarks(removedMarks, addedMarks) {
  const keptMarks = getAnnotations().marks.filter((mark) => !removedMarks.includes(mark));
  const newMarks = addedMarks.filter((mark) => !keptMarks.some((other) => isSameMark(mark, other)));
  return [
    ...removedMarks.map((mark) => ({ type: "remove_mark", image_id: getImageId(), mark })),
    ...newMarks.map((mark) => ({ type: "add_mark", image_id: getImageId(), mark })),
  ];
}

// A box drawn over a mark replaces it, since both are on one object.
export function addBox(box, isNegative) {
  const classOperations = isNegative || getActiveClass() ? [] : [createClassOperation("object")];
  const classId = getActiveClass()?.id ?? classOperations[0]?.class_id;
  const mark = isNegative ? createMark("not", null, { box }) : createMark("example", classId, { box });
  const replacedMark = findBestMatch(getVisibleMarks().filter(({ crowd }) => !crowd), box);
  editAndDetect([...classOperations, ...changeMarks(replacedMark ? [replacedMark] : [], [mark])]);
}

// Replaces the selected item with `mark`, or deletes it if `mark` is null.
function replaceSelection(mark, { isMoved = false } = {}) {
  const item = state.selectedItem;
  const addedMarks = mark ? [mark] : [];
  // Without a "removed" mark, the detection at the old position would reappear.
  const coversDetection = !item.kind || item.kind === "accepted";
  if (coversDetection && (isMoved || !mark)) addedMarks.push(createMark("removed", null, { box: item.box }));
  if (!item.kind) item.overridden = true;
  editAndDetect(changeMarks(item.kind ? [item] : [], addedMarks), { selectedItem: isMoved ? mark : null });
}

function convertSelection(kind) {
  const item = state.selectedItem;
  const definition = item && (getItemClass(item) ?? getActiveClass());
  if (definition) replaceSelection(createMark(kind, definition.id, item));
}

export const markAsExample = () => convertSelection("example");

export function acceptSelection() {
  if (state.selectedItem?.kind !== "example") convertSelection("accepted");
}

export function markAsNegative() {
  if (state.selectedItem) replaceSelection(createMark("not", null, state.selectedItem));
}

export function deleteSelection() {
  if (state.selectedItem) replaceSelection(null);
}

export function moveSelection(box) {
  const item = state.selectedItem;
  replaceSelection(createMark(item.kind ?? "accepted", getItemClass(item)?.id, { ...item, box }), { isMoved: true });
}

export function deleteMissingMarks() {
  editAndDetect(getMissingMarks().map(({ imageId, mark }) => ({ type: "remove_mark", image_id: imageId, mark })));
}

export const toggleDone = () => enqueueAction(applyDoneToggle, { needsDetections: true });

function applyDoneToggle() {
  if (getLoadError()) return updateState();
  const { done } = getAnnotations();
  const marks = getSuggestions().map((detection) => createMark("accepted", getItemClass(detection).id, detection));
  editAndDetect([...changeMarks([], marks), { type: "set_done", image_id: getImageId(), value: !done, previous: done }]);
}
