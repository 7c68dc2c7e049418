// Renames or removes a tag that was made from a search.

import { createExclusiveHandler } from "./actions.js";
import { postJson } from "./api.js";
import { $, createButton, h, setChildren, showToast } from "./dom.js";
import { discardChanges } from "./history.js";
import { buildLink } from "./router.js";
import { refreshState } from "./store.js";

export function openRenameDialog(name, screen) {
  const input = h("input", { value: name, required: true, maxLength: 200, ariaLabel: "New name" });
  openDialog(`Rename “${name}”`, input, h("button.primary", {}, "Rename"), async () => {
    const { tag } = await postJson("tags/rename", { name, new_name: input.value });
    await showUpdatedTags(name, buildLink(screen, { tag }));
    showToast(`Renamed “${name}” to “${tag}”`);
  });
  input.select();
}

export function openRemoveDialog(name, screen) {
  const explanation = h("p", {}, "Your answers about it stay in the table, and apply again if you add the tag back.");
  openDialog(`Remove “${name}”?`, explanation, h("button.no", {}, "Remove"), async () => {
    await postJson("tags/remove", { name });
    await showUpdatedTags(name, buildLink(screen));
    showToast(`Removed “${name}”`);
  });
}

async function showUpdatedTags(oldName, link) {
  discardChanges((change) => change.tag === oldName);
  await refreshState();
  location.hash = link;
}

function openDialog(title, content, submitButton, submit) {
  const dialog = $("#tag-dialog");
  const errorMessage = h("p.error", { role: "alert" });
  const handleSubmit = createExclusiveHandler(async () => {
    try {
      await submit();
      dialog.close();
    } catch (error) {
      if (!dialog.open) throw error;
      errorMessage.textContent = error.message;
    }
  });
  const onsubmit = (event) => {
    event.preventDefault();
    handleSubmit();
  };
  const buttons = h("div.actions", {}, createButton(".quiet", "Cancel", null, () => dialog.close()), submitButton);
  setChildren(dialog, h("form", { onsubmit }, h("h1", {}, title), content, errorMessage, buttons)).showModal();
}
