// The server's state, which every screen reads. `store` emits "change" after each update.

import { createOrderedLoader, getJson } from "./api.js";

export const store = Object.assign(new EventTarget(), { state: null });

export const refreshState = createOrderedLoader(
  () => getJson("state"),
  (state) => {
    store.state = state;
    store.dispatchEvent(new Event("change"));
  },
);

export const findTag = (name) => store.state.tags.find((tag) => tag.name === name);
