// The entry point: binds the buttons and keyboard shortcuts, and renders the header, footer and status message.

import "./classes.js";
import "./masks.js";
import "./thumbnails.js";
import { enqueueAction, hasQueuedActions } from "./action-queue.js";
import { cancelSelection, fitView, zoomView } from "./canvas.js";
import { initializeDialogs } from "./dialogs.js";
import { $, formatCount } from "./dom.js";
import * as edits from "./edits.js";
import { restoreImageOrder, setImageOrder } from "./image-order.js";
import {
  getAnnotations, getClasses, getLoadError, getVisibleMarks, hasPrompts, isLoading, state, subscribe, supportsPromptKind,
  updateState,
} from "./state.js";
import { isSaved, loadOverview, showImage } from "./sync.js";

const ZOOM_FACTOR = 1.4;
const THRESHOLD_STEP = 0.02;
const BUTTON_ACTIONS = {
  undo: edits.undoEdit,
  redo: edits.redoEdit,
  previous: () => enqueueAction(() => showImage(state.imageIndex - 1)),
  next: () => enqueueAction(() => showImage(state.imageIndex + 1)),
  zoom: fitView,
  done: edits.toggleDone,
  accept: edits.acceptSelection,
  "make-example": edits.markAsExample,
  "make-negative": edits.markAsNegative,
  delete: edits.deleteSelection,
  "close-bank": edits.closeBank,
  "delete-missing": edits.deleteMissingMarks,
  "order-by-name": () => setImageOrder(null),
};
const SHORTCUTS = {
  arrowleft: BUTTON_ACTIONS.previous,
  arrowright: BUTTON_ACTIONS.next,
  a: edits.acceptSelection,
  e: edits.markAsExample,
  n: edits.markAsNegative,
  delete: edits.deleteSelection,
  backspace: edits.deleteSelection,
  enter: edits.toggleDone,
  escape: cancelSelection,
  c: () => $("new-class").focus(),
  h: () => updateState({ areBoxesHidden: !state.areBoxesHidden, selectedItem: null }),
  " ": () => $("canvas").classList.add("panning"),
  "[": () => edits.adjustThreshold(-THRESHOLD_STEP),
  "]": () => edits.adjustThreshold(THRESHOLD_STEP),
  "+": () => zoomView(ZOOM_FACTOR),
  "=": () => zoomView(ZOOM_FACTOR),
  "-": () => zoomView(1 / ZOOM_FACTOR),
  0: fitView,
  "?": () => $("show-keys").click(),
  "ctrl+z": (event) => (event.shiftKey ? edits.redoEdit() : edits.undoEdit()),
  "ctrl+y": edits.redoEdit,
  "ctrl+s": () => $("show-save").click(),
};
for (let digit = 1; digit <= 9; digit++) SHORTCUTS[digit] = () => edits.assignClass(getClasses()[digit - 1]);

function handleKeyDown(event) {
  const { target } = event;
  const hasModifier = (event.ctrlKey && !event.altKey) || event.metaKey; // Ctrl with Alt is AltGr.
  const key = `${hasModifier ? "ctrl+" : ""}${event.key.toLowerCase()}`;
  const isTyping = target.matches("input:not([type=range])");
  const activatesControl = target.matches("input, button") && ["enter", " "].includes(key);
  const movesSlider = target.matches("input") && key.startsWith("arrow");
  if (isTyping && key === "escape") target.blur();
  if (!SHORTCUTS[key] || isTyping || activatesControl || movesSlider || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  SHORTCUTS[key](event);
}

// Returns the CSS class and the text of the message over the image.
function getStatusMessage() {
  const error = state.saveError ?? getLoadError() ?? state.storeError ?? state.maskError;
  if (error) return ["error", error];
  if (!state.image) return ["busy", "Opening the image…"];
  if (hasQueuedActions()) return ["busy", "Detecting, then accepting all…"];
  if (state.areBoxesHidden) return ["", "Boxes are hidden. Press H to show them."];
  if (state.isDetecting) return ["busy", "Detecting…"];
  if (state.hasMissingMasks) return ["busy", "Segmenting…"];
  if (hasPrompts() || getVisibleMarks().length) return ["", ""];
  if (!supportsPromptKind("visual")) return ["", "Type the name of a class to detect."];
  const alternative = supportsPromptKind("text") ? ", or type a name" : "";
  return ["", `Drag a box around one object to find similar ones${alternative}.`];
}

function getSaveStatus() {
  if (state.saveError) return isSaved() ? "Disconnected" : "Not saved";
  return isSaved() ? "Saved" : "Saving…";
}

function renderHeader() {
  const { directory_name: directoryName, images } = state.overview;
  document.title = `${directoryName} – petdino studio`;
  $("directory").textContent = `${directoryName} · ${formatCount(images.length, "image")}`;
  $("directory").title = $("directory").textContent;
  $("save-status").textContent = getSaveStatus();
  $("save-status").classList.toggle("failed", Boolean(state.saveError));
  $("undo").disabled = !edits.undoStack.length;
  $("redo").disabled = !edits.redoStack.length;
  $("show-save").disabled = !state.prompts.bank;
  $("show-run").disabled = !hasPrompts();
}

function renderFooter() {
  const { images } = state;
  const { done } = getAnnotations();
  $("previous").disabled = state.imageIndex === 0;
  $("next").disabled = state.imageIndex === images.length - 1;
  $("position").textContent = `${(state.imageIndex + 1).toLocaleString()} / ${images.length.toLocaleString()}`;
  $("image-name").textContent = images[state.imageIndex].name;
  $("image-name").title = images[state.imageIndex].name;
  $("zoom").hidden = !state.image;
  $("done").textContent = done ? "✓ Done" : "Accept all";
  $("done").ariaPressed = done;
  $("done").disabled = Boolean(getLoadError());
}

subscribe(() => {
  const [className, textContent] = getStatusMessage();
  Object.assign($("status-message"), { className, textContent, hidden: !textContent });
  document.body.ariaBusy = isLoading() || hasQueuedActions() || !isSaved();
  renderHeader();
  renderFooter();
});

try {
  await loadOverview();
} catch (error) {
  Object.assign($("status-message"), { className: "error", textContent: error.message, hidden: false });
  document.body.classList.add("unavailable");
  throw error;
}
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) $(id).onclick = () => action();
addEventListener("keydown", handleKeyDown);
addEventListener("keyup", (event) => {
  if (event.key === " ") $("canvas").classList.remove("panning");
});
// A control that is clicked with the mouse releases the focus, so that Enter and the arrows remain shortcuts.
addEventListener("click", (event) => {
  if (event.detail) event.target.closest("button, [type=range]")?.blur();
});
addEventListener("beforeunload", (event) => {
  if (!isSaved()) event.preventDefault();
});
initializeDialogs();
restoreImageOrder();
showImage(state.imageIndex);
