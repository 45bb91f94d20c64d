// The thumbnail list. It is virtualized: only the visible rows are in the DOM.

import { enqueueAction } from "./action-queue.js";
import { getApiUrl } from "./api.js";
import { $, createElement } from "./dom.js";
import { getAnnotations, getVisibleMarks, state, subscribe } from "./state.js";
import { showImage } from "./sync.js";

const ROW_HEIGHT = 128;
const list = $("thumbnails");
const rows = new Map(); // By image index.
let previousImageIndex = null;
let renderedImages = null;

function createRow(index, { id, name }) {
  const thumbnail = createElement("img", { src: getApiUrl(`images/${id}/thumbnail`), alt: "", fetchPriority: "low" });
  thumbnail.onerror = () => Object.assign(thumbnail, { onerror: null, src: "unreadable.svg" });
  const caption = createElement("small", { className: "truncated" }, name);
  const badge = createElement("b");
  const element = createElement("button", { title: name }, thumbnail, caption, badge);
  element.onclick = () => enqueueAction(() => showImage(index));
  element.style.top = `${index * ROW_HEIGHT}px`;
  $("thumbnail-rows").append(element);
  return { element, thumbnail, badge };
}

function getBadgeText(imageId) {
  if (getAnnotations(imageId).done) return "✓";
  return getVisibleMarks(imageId).length || "";
}

function renderRows() {
  const { images } = state;
  const startIndex = Math.floor(list.scrollTop / ROW_HEIGHT);
  const endIndex = Math.min(images.length, startIndex + Math.ceil(list.clientHeight / ROW_HEIGHT) + 1);
  for (const [index, { element, thumbnail }] of rows) {
    if (images === renderedImages && index >= startIndex && index < endIndex) continue;
    thumbnail.removeAttribute("src"); // Aborts its request.
    element.remove();
    rows.delete(index);
  }
  renderedImages = images;
  for (let index = startIndex; index < endIndex; index++) {
    if (!rows.has(index)) rows.set(index, createRow(index, images[index]));
    const { element, badge } = rows.get(index);
    element.ariaCurrent = index === state.imageIndex;
    badge.textContent = getBadgeText(images[index].id);
    badge.hidden = !badge.textContent;
  }
}

subscribe(() => {
  $("thumbnail-rows").style.height = `${state.images.length * ROW_HEIGHT + 8}px`;
  if (previousImageIndex !== state.imageIndex) {
    previousImageIndex = state.imageIndex;
    const rowTop = state.imageIndex * ROW_HEIGHT;
    list.scrollTop = Math.min(rowTop, Math.max(list.scrollTop, rowTop + 2 * ROW_HEIGHT - list.clientHeight));
  }
  renderRows();
});
list.onscroll = renderRows;
addEventListener("resize", renderRows);
