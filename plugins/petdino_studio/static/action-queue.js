// Defers actions that need the current detections. Later navigation and undo queue behind them, to keep their order.

import { isLoading, subscribe, updateState } from "./state.js";

const queue = [];

export const hasQueuedActions = () => queue.length > 0;

export function enqueueAction(action, { needsDetections = false } = {}) {
  queue.push({ action, needsDetections });
  runQueuedActions();
  if (hasQueuedActions()) updateState();
}

function runQueuedActions() {
  while (hasQueuedActions() && !(queue[0].needsDetections && isLoading())) queue.shift().action();
}

// Actions update the state, so they must not run inside a listener.
subscribe(() => queueMicrotask(runQueuedActions));
