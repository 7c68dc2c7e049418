// A grid of image cards, with keyboard navigation.

import { getImageUrl } from "./api.js";
import { createImage, h } from "./dom.js";

export function createCard(image, onclick, ...controls) {
  const thumbnail = createImage(getImageUrl(image, "small"), image.name, { loading: "lazy" });
  return h("li.card", { tabIndex: 0 }, h("div.frame", { onclick, title: image.path }, thumbnail), ...controls);
}

export function createCardButton(classSelector, symbol, label, onclick) {
  return h(`button.mini${classSelector}`, { title: label, ariaLabel: label, tabIndex: -1, onclick }, symbol);
}

// Each card has an `actions` object. `actionNames` maps keys to its methods, which run on the focused card.
export function createGridKeyBindings(root, actionNames) {
  const getCards = () => [...root.querySelectorAll(".card")];
  const getFocusedCard = () => document.activeElement.closest(".card");
  const moveFocus = (columnOffset, rowOffset) => {
    const cards = getCards();
    const columnCount = cards.filter((card) => card.offsetTop === cards[0].offsetTop).length;
    const index = getFocusedCard() ? cards.indexOf(getFocusedCard()) + columnOffset + rowOffset * columnCount : 0;
    cards[index]?.focus();
  };
  const bindings = {
    arrowleft: () => moveFocus(-1, 0),
    arrowright: () => moveFocus(1, 0),
    arrowup: () => moveFocus(0, -1),
    arrowdown: () => moveFocus(0, 1),
  };
  for (const [key, name] of Object.entries(actionNames)) {
    bindings[key] = () => (getFocusedCard() ? getFocusedCard().actions[name]() : moveFocus(0, 0));
  }
  return bindings;
}

export function createLegend(descriptions) {
  return h("p.hint.legend", {}, Object.entries(descriptions).map(([key, text]) => h("span", {}, h("kbd", {}, key), text)));
}
