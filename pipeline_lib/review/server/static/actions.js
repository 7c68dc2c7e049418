// Runs the user's actions one at a time, and shows their errors. `actionEvents` emits "idle" after the last.

import { showToast } from "./dom.js";

export const actionEvents = new EventTarget();

let queue = Promise.resolve();
let pendingCount = 0;

export const isBusy = () => pendingCount > 0;

// For an action on a target that stays in place, such as a card: it waits for those before it.
export function enqueueAction(action) {
  pendingCount += 1;
  document.body.ariaBusy = "true";
  queue = queue
    .then(action)
    .catch((error) => showToast(error.message, { isError: true }))
    .finally(() => {
      pendingCount -= 1;
      if (isBusy()) return;
      document.body.ariaBusy = null;
      actionEvents.dispatchEvent(new Event("idle"));
    });
}

// For an action that replaces the screen's content: a repeat would apply to content that the user has not seen.
export function createExclusiveHandler(action) {
  return () => {
    if (!isBusy()) enqueueAction(action);
  };
}

// Stops the later clicks of a double click, wherever they land, and clicks on disabled buttons.
export function suppressUnintendedClick(event) {
  if (event.detail > 1 || event.target.closest('[aria-disabled="true"]')) {
    event.preventDefault();
    event.stopPropagation();
  }
}
