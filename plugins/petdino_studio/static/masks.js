// With `petdino studio --masks`: requests the mask of each box in view, and draws it under the boxes.

import { postJson } from "./api.js";
import { $ } from "./dom.js";
import { getClassColor, getExportedItems, getImageId, getItemClass, isLoading, state, subscribe, updateState } from "./state.js";
import { isSaved } from "./sync.js";

// Masks appear in groups of this many, and a request for another image waits for at most one group.
const BOXES_PER_REQUEST = 16;

const pathsByImage = new WeakMap(); // By `state.image`: a map from a box's key to its SVG path data.
let isRequesting = false;

const getBoxKey = (box) => box.map(Math.round).join();

function createMaskElement(item, pathData) {
  const element = document.createElementNS($("canvas").namespaceURI, "path");
  element.setAttribute("d", pathData);
  element.style.setProperty("--color", getClassColor(getItemClass(item)));
  return element;
}

async function requestMasks(boxes, paths) {
  isRequesting = true;
  let outlines = [];
  let maskError = null;
  try {
    outlines = await postJson(`images/${getImageId()}/masks`, { boxes });
  } catch (error) {
    maskError = error.message;
  }
  // After an error the paths are empty, so the request is not repeated until the image is opened again.
  for (const [index, box] of boxes.entries()) {
    paths.set(getBoxKey(box), (outlines[index] ?? []).map((points) => `M${points.join(" ")}Z`).join(""));
  }
  isRequesting = false;
  updateState({ maskError });
}

subscribe(() => {
  if (!state.overview.has_masks || !state.image) return;
  if (!pathsByImage.has(state.image)) pathsByImage.set(state.image, new Map());
  const paths = pathsByImage.get(state.image);
  const hasPath = ({ box }) => paths.has(getBoxKey(box));
  const ready = getExportedItems().filter(hasPath);
  const missingBoxes = getExportedItems().filter((item) => !hasPath(item)).map(({ box }) => box);
  $("masks").replaceChildren(...ready.map((item) => createMaskElement(item, paths.get(getBoxKey(item.box)))));
  state.hasMissingMasks = missingBoxes.length > 0;
  const isIdle = !isRequesting && isSaved() && !isLoading(); // Detections come first.
  if (state.hasMissingMasks && isIdle) requestMasks(missingBoxes.slice(0, BOXES_PER_REQUEST), paths);
});
