// Lists a tag's images, each of which can be confirmed or corrected.

import { enqueueAction } from "./actions.js";
import { createOrderedLoader, postJson } from "./api.js";
import { createButton, createNotice, formatNumber, formatPercent, h, setChildren } from "./dom.js";
import { createCard, createCardButton, createGridKeyBindings, createLegend } from "./grid.js";
import { describeAnswer, submitAnswers } from "./history.js";
import { buildLink } from "./router.js";
import { openViewer } from "./viewer.js";

const CATEGORIES = {
  tagged: { label: "Tagged", emptyTitle: "No image has this tag", emptyText: "If some should, look under Not tagged and say yes to them." },
  untagged: { label: "Not tagged", emptyTitle: "Every image has this tag", emptyText: "If some should not, look under Tagged and say no to them." },
  answered: { label: "Answered", emptyTitle: "No answers yet", emptyText: "The images that you say yes or no to appear here." },
};

export async function mountBrowse(root, { tag, category }) {
  if (!Object.hasOwn(CATEGORIES, category)) category = "tagged";
  const cards = new Map(); // by image id. A card stays in place when an answer moves it to another category.
  const grid = h("ul.grid");
  const tabs = h("div.segments");
  const legend = createLegend({ "←→": "move", Y: "yes", N: "no", "⌫": "clear", Z: "enlarge" });
  const emptyNotice = createNotice(CATEGORIES[category].emptyTitle, CATEGORIES[category].emptyText);
  const moreButton = createButton(".more", "Show more", null, () => enqueueAction(loadNextPage));
  let submissionCount = 0;

  async function fetchPage() {
    const countAtRequest = submissionCount;
    const page = await postJson("browse", { tag, category, displayed_ids: [...cards.keys()] });
    return { ...page, isOutdated: countAtRequest !== submissionCount };
  }

  function renderPage(page, appendsCards) {
    if (!page.isOutdated) {
      for (const image of page.displayed) cards.get(image.id).update(image);
    }
    const newImages = appendsCards ? page.next_page.filter((image) => !cards.has(image.id)) : [];
    for (const image of newImages) {
      cards.set(image.id, createBrowseCard(image, tag, saveAnswer));
      grid.append(cards.get(image.id).element);
    }
    const createTab = ([name, { label }]) => {
      const properties = { href: buildLink("browse", { tag, category: name }), ariaCurrent: name === category ? "true" : null };
      return h("a", properties, label, h("span.size", {}, formatNumber(page.counts[name])));
    };
    setChildren(tabs, Object.entries(CATEGORIES).map(createTab));
    moreButton.hidden = page.remaining_count <= newImages.length;
    legend.hidden = cards.size === 0;
    emptyNotice.hidden = cards.size > 0;
  }

  async function saveAnswer(image, value) {
    await submitAnswers({ [image.id]: value }, { screen: "browse", tag, description: describeAnswer(value, tag, image) });
    submissionCount += 1;
  }

  const loadNextPage = async () => renderPage(await fetchPage(), true);
  const refresh = createOrderedLoader(fetchPage, (page) => renderPage(page, cards.size === 0));

  await loadNextPage();
  setChildren(root, h("div.heading", {}, h("h1", {}, tag), tabs), legend, grid, moreButton, emptyNotice);
  return {
    keyBindings: createGridKeyBindings(root, { y: "yes", n: "no", backspace: "clear", z: "open", enter: "open" }),
    refresh,
    handleUndo: refresh,
  };
}

// Each button sets one value and none toggles, so that pressing it again changes nothing.
function createBrowseCard(image, tag, saveAnswer) {
  const setAnswer = (value) =>
    enqueueAction(async () => {
      if (image.answer === value) return;
      await saveAnswer(image, value);
      update({ ...image, answer: value });
    });
  const createKeyHandler = (value) => () => {
    setAnswer(value);
    (element.nextElementSibling ?? element).focus();
  };
  const [yes, no, clear] = [true, false, null].map(createKeyHandler);
  const open = () => openViewer(image, { tag, choices: [[".no", "No", "N", no], [".yes", "Yes", "Y", yes]] });

  const label = h("span.score");
  const clearButton = createCardButton("", "↺", "Clear the answer", () => setAnswer(null));
  const noButton = createCardButton(".no", "✕", "No", () => setAnswer(false));
  const yesButton = createCardButton(".yes", "✓", "Yes", () => setAnswer(true));
  const element = createCard(image, open, h("div.bar", {}, label, clearButton, noButton, yesButton));
  element.actions = { yes, no, clear, open };

  function update(currentImage) {
    image = currentImage;
    element.dataset.answer = image.answer;
    if (image.answer === null) label.textContent = formatPercent(image.probability);
    else label.textContent = image.answer ? "Yes" : "No";
    clearButton.hidden = image.answer === null;
    noButton.ariaPressed = image.answer === false;
    yesButton.ariaPressed = image.answer === true;
  }

  update(image);
  return { element, update };
}
