// The URL fragment names the screen and its parameters, as in #browse?tag=cat.

import { findTag, store } from "./store.js";

const SCREEN_NAMES = ["teach", "browse", "search", "audit"]; // and "list", if there is a question list
export const SINGLE_TAG_SCREENS = ["browse", "audit"];

export function getRoute() {
  const [name, query] = location.hash.slice(1).split("?");
  const defaultScreen = store.state.listed_count ? "list" : "teach";
  const screen = SCREEN_NAMES.includes(name) ? name : defaultScreen;
  const params = Object.fromEntries(new URLSearchParams(query));
  if (!findTag(params.tag)) params.tag = SINGLE_TAG_SCREENS.includes(screen) ? store.state.tags[0].name : undefined;
  return { screen, params };
}

export function buildLink(screen, params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return query ? `#${screen}?${query}` : `#${screen}`;
}
