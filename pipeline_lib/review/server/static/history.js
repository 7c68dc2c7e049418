// This tab's changes. Each is undone by its id, and only from the screen on which it was made.

import { postJson } from "./api.js";
import { hideToast } from "./dom.js";

let changes = [];

// `answers` maps image ids to true, false, null (remove the answer) or "skip".
// `change` has the `screen`, the `tag`, a `description` for the user, and any data that the screen needs after an undo.
export async function submitAnswers(answers, change) {
  const response = await postJson("answers", { tag: change.tag, answers, is_audit: change.screen === "audit" });
  hideToast(); // it describes an earlier attempt
  changes.push({ ...change, id: response.change_id });
}

// Without `tag`, a change to any tag qualifies.
export function findLastChange(screen, tag) {
  return changes.findLast((change) => change.screen === screen && (!tag || change.tag === tag));
}

export function discardChanges(predicate) {
  changes = changes.filter((change) => !predicate(change));
}

export async function undoChange(change) {
  try {
    await postJson("undo", { change_id: change.id });
  } catch (error) {
    // The server rejects a superseded change for good. After any other failure, the user can retry.
    if (error.status === 400) discardChanges((other) => other === change);
    throw new Error(`Not undone: ${change.description} (${error.message})`);
  }
  discardChanges((other) => other === change);
}

export function describeAnswer(value, tag, image) {
  const prefix = { true: "Yes to", false: "No to", skip: "Skipped", null: "Cleared" }[value];
  return `${prefix} “${tag}” for ${image.name}`;
}
