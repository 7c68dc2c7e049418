// Finds images by text or by similarity, and turns a query into a tag.

import { createExclusiveHandler } from "./actions.js";
import { postJson } from "./api.js";
import { createButton, createNotice, formatCount, formatNumber, h, setChildren, showToast } from "./dom.js";
import { createCard, createGridKeyBindings } from "./grid.js";
import { buildLink } from "./router.js";
import { refreshState, store } from "./store.js";
import { openViewer } from "./viewer.js";

const PAGE_SIZE = 60; // images

export async function mountSearch(root, { text = "", like }) {
  const input = h("input", { type: "search", value: text, maxLength: 200, placeholder: "Describe an image, such as “red bus”", ariaLabel: "Search" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = buildLink("search", { text: input.value.trim() });
  };
  const results = h("div");
  setChildren(root, h("form", { onsubmit, role: "search" }, input, h("button.primary", {}, "Search")), results);
  if (!text && !like) {
    setChildren(results, createNotice("Find anything", "Search in your own words. One click turns a search into a tag."));
    input.focus();
    return {};
  }

  const addTag = createExclusiveHandler(async () => {
    showToast(`Adding the tag “${text}”…`);
    const { tag } = await postJson("tags/add", { name: text });
    await refreshState();
    showToast(`“${tag}” is now a tag. A few answers will improve it.`);
    location.hash = buildLink("teach", { tag });
  });
  const tagControl = h("div");

  function renderTagControl() {
    const existingTag = store.state.tags.find((tag) => tag.name.toLowerCase() === text.toLowerCase());
    if (existingTag) setChildren(tagControl, h("a.button", { href: buildLink("browse", { tag: existingTag.name }) }, "Browse this tag"));
    else if (!like) setChildren(tagControl, createButton(".primary", `Make “${text}” a tag`, null, addTag));
  }

  async function loadResults(limit) {
    const { images, match_count: matchCount, is_lower_bound: isLowerBound } = await postJson("search", { text, like, limit });
    const splitIndex = like ? images.length : matchCount;
    let title = "Similar images";
    const qualifier = isLowerBound ? "At least " : "";
    if (!like) title = matchCount ? `${qualifier}${formatCount(matchCount, "image")} found` : "Nothing clearly matches";
    if (!like && matchCount > images.length) title += `, showing the best ${formatNumber(images.length)}`;
    const hasMore = images.length < store.state.image_count;
    setChildren(
      results,
      h("div.heading", {}, h("h1", {}, title), tagControl),
      createGrid(images.slice(0, splitIndex)),
      images.length > splitIndex && h("h2", {}, matchCount ? "The next closest" : "The closest images"),
      createGrid(images.slice(splitIndex)),
      hasMore && createButton(".more", "Show more", null, createExclusiveHandler(() => loadResults(limit + PAGE_SIZE))),
    );
  }

  setChildren(results, createNotice("Searching", "The first search takes a few seconds.", h("progress")));
  await loadResults(PAGE_SIZE);
  renderTagControl();
  return { keyBindings: createGridKeyBindings(root, { z: "open", enter: "open" }), refresh: renderTagControl };
}

function createGrid(images) {
  return images.length > 0 && h("ul.grid", {}, images.map(createResultCard));
}

function createResultCard(image) {
  const open = () => openViewer(image);
  const card = createCard(image, open, h("div.bar", {}, h("span.score", {}, image.name)));
  card.actions = { open };
  return card;
}
