// The order of the images: by name, or as `petdino select` ranks them. A tab keeps its ranking across reloads.

import { $ } from "./dom.js";
import { getImageId, state, subscribe, updateState } from "./state.js";

const getStorageKey = () => `order-${state.overview.project_id}`;

// Puts the images of `rankedIds` first, or restores the order by name if it is null. The current image stays.
export function setImageOrder(rankedIds) {
  sessionStorage.setItem(getStorageKey(), JSON.stringify(rankedIds));
  const ranks = new Map(rankedIds?.map((id, rank) => [id, rank]));
  const getRank = ({ id }) => ranks.get(id) ?? ranks.size;
  const images = state.overview.images.toSorted((a, b) => getRank(a) - getRank(b));
  const imageId = getImageId();
  updateState({ images, imageIndex: images.findIndex(({ id }) => id === imageId), isRanked: Boolean(rankedIds) });
}

export const restoreImageOrder = () => setImageOrder(JSON.parse(sessionStorage.getItem(getStorageKey())));

subscribe(() => {
  $("order-by-name").ariaPressed = !state.isRanked;
  $("order-by-value").ariaPressed = state.isRanked;
});
