// Geometry of [x1, y1, x2, y2] boxes.

const SAME_OBJECT_IOU = 0.5;

export const computeArea = ([x1, y1, x2, y2]) => Math.max(0, x2 - x1) * Math.max(0, y2 - y1);
export const sortCorners = (x1, y1, x2, y2) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];

function computeIou(a, b) {
  const overlap = [Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])];
  return computeArea(overlap) / (computeArea(a) + computeArea(b) - computeArea(overlap));
}

// Returns the item that is on the same object as `box`, or null.
export function findBestMatch(items, box) {
  let bestMatch = null;
  let bestIou = SAME_OBJECT_IOU;
  for (const item of items) {
    const iou = computeIou(item.box, box);
    if (iou > bestIou) {
      bestMatch = item;
      bestIou = iou;
    }
  }
  return bestMatch;
}

export function containsCenter([x1, y1, x2, y2], innerBox) {
  const x = (innerBox[0] + innerBox[2]) / 2;
  const y = (innerBox[1] + innerBox[3]) / 2;
  return x1 < x && x < x2 && y1 < y && y < y2;
}
