// The image and its boxes: zooming, panning, drawing, selecting, moving and resizing.

import { computeArea, containsCenter, sortCorners } from "./boxes.js";
import { $, clamp } from "./dom.js";
import * as edits from "./edits.js";
import {
  findCurrentItem, getActiveClass, getAnnotations, getClassColor, getConfidentDetections, getItemClass, getSuggestions,
  getVisibleMarks, state, subscribe, updateState,
} from "./state.js";

// In screen pixels.
const IMAGE_MARGIN = 20;
const MIN_DRAG_DISTANCE = 4;
const HANDLE_SIZE = 9;
// A box that covers more of the image is moved only by its handles, since it leaves no room to start drawing.
const MAX_MOVABLE_AREA_RATIO = 0.8;
// Each resize handle's position, as fractions of the box's width and height.
const HANDLES = { nw: [0, 0], n: [0.5, 0], ne: [1, 0], e: [1, 0.5], se: [1, 1], s: [0.5, 1], sw: [0, 1], w: [0, 0.5] };

const canvas = $("canvas");
const itemsByElement = new WeakMap();
let view = { x: 0, y: 0, scale: 1, isFitted: true };
let renderedImage = null;
let drag = null; // Its `mode` is "pan", "draw", "move" or "resize". Its `box` is set after MIN_DRAG_DISTANCE.

function createRectangle([x1, y1, x2, y2], className, color) {
  const element = document.createElementNS(canvas.namespaceURI, "rect");
  const attributes = { x: x1, y: y1, width: x2 - x1, height: y2 - y1, class: className };
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.style.setProperty("--color", color ?? "");
  return element;
}

const isDraggingSelection = () => drag?.mode === "move" || drag?.mode === "resize";

function getDisplayedBox(item) {
  const isDragged = item === state.selectedItem && isDraggingSelection() && drag.box;
  return isDragged ? drag.box : item.box;
}

function createItemElement(item) {
  const definition = getItemClass(item);
  const element = createRectangle(getDisplayedBox(item), item.kind ?? "detection", definition && getClassColor(definition));
  element.classList.toggle("selected", item === state.selectedItem);
  itemsByElement.set(element, item);
  return element;
}

function renderBoxes() {
  // The detection under an example shows how well the model fits it, but is neither counted nor selectable.
  const examples = getAnnotations().done ? [] : getVisibleMarks().filter((mark) => mark.kind === "example");
  const overriddenElements = getConfidentDetections()
    .filter(({ overridden, box }) => overridden && examples.some((mark) => containsCenter(mark.box, box)))
    .map((detection) => createRectangle(detection.box, "detection overridden", getClassColor(getItemClass(detection))));
  // Smaller boxes are on top, so that they can be clicked.
  const items = [...getSuggestions(), ...getVisibleMarks()].sort((a, b) => computeArea(b.box) - computeArea(a.box));
  $("boxes").replaceChildren(...overriddenElements, ...items.map(createItemElement));
}

function renderHandles([x1, y1, x2, y2]) {
  const radius = HANDLE_SIZE / view.scale / 2;
  for (const [name, [xFraction, yFraction]] of Object.entries(HANDLES)) {
    const x = x1 + xFraction * (x2 - x1);
    const y = y1 + yFraction * (y2 - y1);
    const handle = createRectangle([x - radius, y - radius, x + radius, y + radius], "handle");
    handle.dataset.handle = name;
    handle.style.cursor = `${name}-resize`;
    $("handles").append(handle);
  }
}

// Places the toolbar below the box, or above it if there is no room.
function positionToolbar([x1, y1, x2, y2]) {
  const { offsetWidth, offsetHeight, style } = $("box-toolbar");
  const topIfBelow = view.y + y2 * view.scale + 12;
  const topIfAbove = view.y + y1 * view.scale - offsetHeight - 12;
  const top = topIfBelow + offsetHeight < canvas.clientHeight ? topIfBelow : topIfAbove;
  const left = view.x + ((x1 + x2) / 2) * view.scale - offsetWidth / 2;
  style.top = `${clamp(top, 8, canvas.clientHeight - offsetHeight - 8)}px`;
  style.left = `${clamp(left, 8, canvas.clientWidth - offsetWidth - 8)}px`;
}

function renderSelection() {
  const item = state.image && state.selectedItem;
  $("handles").replaceChildren();
  $("box-toolbar").hidden = !item || Boolean(drag?.box);
  if (!item) return;
  $("box-caption").textContent = [getItemClass(item)?.name ?? "Not this", item.score?.toFixed(2)].join(" ");
  $("box-caption").title = $("box-caption").textContent;
  $("accept").hidden = Boolean(item.kind);
  $("make-example").hidden = item.kind === "example";
  $("make-negative").hidden = item.kind === "not";
  renderHandles(getDisplayedBox(item));
  positionToolbar(getDisplayedBox(item));
}

function setView(newView) {
  view = newView;
  $("view").setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
  $("zoom").textContent = `${Math.round(view.scale * 100)}%`;
  renderSelection();
}

function computeFittedView() {
  const { width, height } = state.image;
  const { clientWidth, clientHeight } = canvas;
  const scale = Math.min((clientWidth - 2 * IMAGE_MARGIN) / width, (clientHeight - 2 * IMAGE_MARGIN) / height);
  return { x: (clientWidth - width * scale) / 2, y: (clientHeight - height * scale) / 2, scale, isFitted: true };
}

export function fitView() {
  if (state.image) setView(computeFittedView());
}

// Keeps the canvas point (x, y) fixed.
export function zoomView(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  if (!state.image) return;
  const fittedScale = computeFittedView().scale;
  const scale = clamp(view.scale * factor, fittedScale / 2, Math.max(32, fittedScale));
  const ratio = scale / view.scale;
  setView({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale });
}

subscribe(() => {
  const { image } = state;
  $("view").style.display = image ? "" : "none";
  canvas.classList.toggle("boxes-hidden", state.areBoxesHidden);
  if (image !== renderedImage) drag = null;
  if (image && image !== renderedImage) {
    $("image").setAttribute("width", image.width);
    $("image").setAttribute("height", image.height);
    $("image").setAttribute("href", image.url);
    fitView();
  }
  renderedImage = image;
  renderBoxes();
  renderSelection();
});

// Pointer events

function getCanvasPoint(event) {
  const { left, top } = canvas.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

function getImagePoint(event) {
  const [x, y] = getCanvasPoint(event);
  const { width, height } = state.image;
  return [clamp((x - view.x) / view.scale, 0, width), clamp((y - view.y) / view.scale, 0, height)];
}

function computeDraggedBox([x, y]) {
  const [startX, startY] = drag.imageStart;
  if (drag.mode === "draw") return sortCorners(startX, startY, x, y);
  let [x1, y1, x2, y2] = state.selectedItem.box;
  if (drag.mode === "move") {
    const dx = clamp(x - startX, -x1, state.image.width - x2);
    const dy = clamp(y - startY, -y1, state.image.height - y2);
    return [x1 + dx, y1 + dy, x2 + dx, y2 + dy];
  }
  if (drag.handle.includes("w")) x1 = x;
  if (drag.handle.includes("n")) y1 = y;
  if (drag.handle.includes("e")) x2 = x;
  if (drag.handle.includes("s")) y2 = y;
  return sortCorners(x1, y1, x2, y2);
}

function getDragMode(event, item) {
  if (event.button !== 0 || canvas.classList.contains("panning")) return "pan";
  if (event.target.dataset.handle) return "resize";
  if (!item || item !== state.selectedItem || event.shiftKey) return "draw";
  const areaRatio = computeArea(item.box) / (state.image.width * state.image.height);
  return areaRatio > MAX_MOVABLE_AREA_RATIO ? "draw" : "move";
}

canvas.onpointerdown = (event) => {
  if (!state.image) return;
  const item = itemsByElement.get(event.target) ?? null;
  drag = {
    mode: getDragMode(event, item),
    item,
    handle: event.target.dataset.handle,
    canvasStart: getCanvasPoint(event),
    imageStart: getImagePoint(event),
    startView: view,
  };
  document.activeElement.blur();
  canvas.setPointerCapture(event.pointerId);
};

canvas.onpointermove = (event) => {
  if (!drag || (isDraggingSelection() && !state.selectedItem)) return;
  const [dx, dy] = getCanvasPoint(event).map((value, axis) => value - drag.canvasStart[axis]);
  if (drag.mode === "pan") return setView({ x: drag.startView.x + dx, y: drag.startView.y + dy, scale: view.scale });
  if (!drag.box && Math.hypot(dx, dy) < MIN_DRAG_DISTANCE) return;
  drag.box = computeDraggedBox(getImagePoint(event));
  if (drag.mode === "draw") {
    drag.outline?.remove();
    drag.outline = createRectangle(drag.box, event.shiftKey ? "not" : "example", getClassColor(getActiveClass()));
    $("boxes").append(drag.outline);
  } else {
    renderBoxes();
  }
  renderSelection();
};

function isTooSmall([x1, y1, x2, y2]) {
  return Math.min(x2 - x1, y2 - y1) < Math.max(1, MIN_DRAG_DISTANCE / view.scale / 2);
}

canvas.onpointerup = (event) => {
  if (!drag) return;
  const { mode, box, item } = drag;
  drag = null;
  if (!box) {
    const clickedItem = findCurrentItem(item);
    if (mode === "draw") updateState({ selectedItem: clickedItem === state.selectedItem ? null : clickedItem });
  } else if (isTooSmall(box)) {
    updateState();
  } else if (mode === "draw") {
    edits.addBox(box, event.shiftKey);
  } else if (state.selectedItem) {
    edits.moveSelection(box);
  }
};

export function cancelSelection() {
  drag = null;
  updateState({ selectedItem: null });
}

canvas.onpointercancel = cancelSelection;
canvas.oncontextmenu = (event) => event.preventDefault();
canvas.onwheel = (event) => {
  event.preventDefault();
  const pixelsPerStep = event.ctrlKey ? 100 : 300; // A pinch gesture arrives as Ctrl and the wheel.
  zoomView(Math.exp(-clamp(event.deltaY, -60, 60) / pixelsPerStep), ...getCanvasPoint(event));
};
new ResizeObserver(() => {
  if (view.isFitted) fitView();
}).observe($("viewport"));
