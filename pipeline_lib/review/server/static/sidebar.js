// The list of tags with their progress, and the footer below it.

import { $, formatCount, h, setChildren } from "./dom.js";
import { buildLink } from "./router.js";
import { findTag } from "./store.js";
import { openRemoveDialog, openRenameDialog } from "./tag-dialogs.js";

const MIN_TAGS_FOR_FILTER = 12;

export function renderSidebar(state, { screen, params }) {
  const doneCount = state.tags.filter((tag) => tag.done).length;
  const tagCount = state.tags.length;
  setChildren($("#overall"), h("strong", {}, `${doneCount} of ${formatCount(tagCount, "tag")} done`), h("progress", { max: tagCount, value: doneCount }));

  const targetScreen = ["list", "search"].includes(screen) ? "browse" : screen;
  const createItem = (name, ...children) => {
    const isCurrent = screen !== "search" && name === params.tag;
    return h("li", {}, h("a", { href: buildLink(targetScreen, { tag: name }), ariaCurrent: isCurrent ? "true" : null }, ...children));
  };
  const filterText = $("#filter").value.trim().toLowerCase();
  const visibleTags = state.tags.filter((tag) => tag.name.toLowerCase().includes(filterText));
  $("#filter").hidden = tagCount < MIN_TAGS_FOR_FILTER && !filterText;
  setChildren(
    $("#tags"),
    screen === "teach" && createItem(undefined, h("span.ring.any"), h("span.name", {}, "Most useful first")),
    visibleTags.map((tag) => createItem(tag.name, createProgressRing(tag), h("span.name", { title: tag.name }, tag.name), createAnswerCounts(tag))),
  );

  const picker = $("#picker");
  const createOption = (tag) => h("option", { value: tag.name }, tag.name + (tag.done ? " ✓" : ""));
  setChildren(picker, ["list", "teach", "search"].includes(screen) && h("option", { value: "" }, "All tags"), state.tags.map(createOption));
  picker.value = params.tag ?? "";
  picker.onchange = () => {
    location.hash = buildLink(targetScreen, { tag: picker.value });
    picker.blur();
  };

  $("#tag-actions").hidden = !findTag(params.tag)?.editable;
  $("#rename-tag").onclick = () => openRenameDialog(params.tag, screen);
  $("#remove-tag").onclick = () => openRemoveDialog(params.tag, screen);
  if (!$("#footer").hasChildNodes()) renderFooter(state);
}

function createProgressRing(tag) {
  const label = tag.done ? "Done" : "Needs answers";
  const ring = h(tag.done ? "span.ring.done" : "span.ring", { role: "img", title: label, ariaLabel: label });
  ring.style.setProperty("--progress", tag.progress);
  return ring;
}

function createAnswerCounts({ yes, no }) {
  if (yes + no === 0) return null;
  return h("span.answer-counts", { title: `${yes} yes, ${no} no` }, h("span.yes", {}, `${yes}`), " · ", `${no}`);
}

function renderFooter(state) {
  const failureList = h("ul", {}, state.failures.map((message) => h("li", {}, message)));
  setChildren(
    $("#footer"),
    h("p", {}, `${formatCount(state.image_count, "image")}. Each answer is saved at once in `, h("code", {}, state.table)),
    state.failure_count > 0 && h("details", {}, h("summary", {}, `${formatCount(state.failure_count, "file")} skipped`), failureList),
  );
}
