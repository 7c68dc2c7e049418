// The entry point: startup, polling, the header, the undo bar, the keyboard, and the current screen.

import { actionEvents, createExclusiveHandler, enqueueAction, isBusy, suppressUnintendedClick } from "./actions.js";
import { postJson } from "./api.js";
import { mountAudit } from "./audit.js";
import { mountBrowse } from "./browse.js";
import { $, createButton, createNotice, formatNumber, h, setChildren, setDisabled, showToast } from "./dom.js";
import { findLastChange, undoChange } from "./history.js";
import { mountList } from "./list.js";
import { SINGLE_TAG_SCREENS, buildLink, getRoute } from "./router.js";
import { mountSearch } from "./search.js";
import { renderSidebar } from "./sidebar.js";
import { refreshState, store } from "./store.js";
import { mountTeach } from "./teach.js";
import { getViewerKeyBindings } from "./viewer.js";

const STARTUP_POLL_INTERVAL_MS = 300;
const POLL_INTERVAL_MS = 2000;

// A mount function takes the screen's element, the route's parameters, and a callback that replaces the screen
// with an error. It returns `keyBindings`, and optionally `refresh()`, which is called when the answers have
// changed, and `handleUndo(change)`.
const MOUNT_FUNCTIONS = { list: mountList, teach: mountTeach, browse: mountBrowse, search: mountSearch, audit: mountAudit };

let currentScreen = {};
let currentRoute = null;
let renderedState = null; // as JSON
let isScreenStale = false;

async function mountScreen() {
  if (store.state?.phase !== "ready") return;
  currentRoute = getRoute();
  currentScreen = {};
  const root = h(`div.screen.${currentRoute.screen}`);
  $("#viewer").close();
  setChildren($("main"), root).scrollTop = 0;
  renderLayout();

  const showError = (error) => {
    if (!root.isConnected) return;
    const retryButton = createButton(".primary", "Try again", "Enter", mountScreen);
    setChildren($("main"), createNotice("This screen could not be loaded", error.message, retryButton));
    const keyBindings = Object.fromEntries(["enter", "y", "n", "s"].map((key) => [key, mountScreen]));
    currentScreen = { keyBindings, refresh: mountScreen, handleUndo: mountScreen };
  };
  try {
    const screen = await MOUNT_FUNCTIONS[currentRoute.screen](root, currentRoute.params, showError);
    if (root.isConnected) currentScreen = screen;
  } catch (error) {
    showError(error);
  }
}

function renderLayout() {
  const { state } = store;
  const { screen, params } = currentRoute;
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.textContent.toLowerCase();
    link.href = buildLink(name, SINGLE_TAG_SCREENS.includes(name) ? { tag: params.tag } : {});
    link.hidden = name === "list" && !state.listed_count;
    link.ariaCurrent = name === screen ? "page" : null;
  }
  if (state.is_project) $("#save").textContent = "How to build";
  else $("#save").textContent = state.was_saved && !state.has_unsaved_changes ? "Tagger saved" : "Save tagger";
  setDisabled($("#save"), !state.is_project && !state.has_unsaved_changes);
  renderSidebar(state, currentRoute);
  renderUndoBar();
}

const findUndoableChange = () => findLastChange(currentRoute.screen, currentRoute.params.tag);

function renderUndoBar() {
  const change = findUndoableChange();
  $("#undo-bar").hidden = currentRoute.screen === "search";
  $("#undo-description").textContent = $("#undo-description").title = change?.description ?? "Nothing to undo here";
  setDisabled($("#undo"), !change);
}

function undoLastChange() {
  enqueueAction(async () => {
    const change = findUndoableChange();
    if (!change) return showToast("There is nothing to undo on this screen.");
    const screen = currentScreen;
    await undoChange(change);
    showToast(`Undone: ${change.description}`);
    await screen.handleUndo?.(change);
  });
}

async function saveTagger() {
  if (store.state.is_project) return showToast("Your answers are in the project. Run dvc repro to build the tagger with them.");
  const { directory } = await postJson("save");
  showToast(`The taught tagger is in ${directory}`);
}

function handleStateChange() {
  const stateJson = JSON.stringify(store.state);
  if (!currentRoute || stateJson === renderedState) return;
  renderedState = stateJson;
  isScreenStale = true;
  renderLayout();
}

// Fetches the server's state and updates the screen, after an action here or an answer in another tab.
async function synchronizeState() {
  try {
    await refreshState();
    if (!$("#banner").hidden) isScreenStale = true;
    $("#banner").hidden = true;
    if (isBusy()) return;
    if (getRoute().params.tag !== currentRoute.params.tag) return await mountScreen(); // renamed or removed
    if (isScreenStale && currentScreen.refresh) {
      isScreenStale = false;
      await currentScreen.refresh();
    }
  } catch (error) {
    setChildren($("#banner"), error.message).hidden = false;
  }
}

async function pollState() {
  if (!document.hidden) await synchronizeState();
  setTimeout(pollState, POLL_INTERVAL_MS);
}

function handleKeyDown(event) {
  const hasModifier = event.ctrlKey || event.metaKey;
  const key = hasModifier && event.key === "z" ? "u" : event.key.toLowerCase();
  const isTyping = event.target.matches("input, select") || $("#tag-dialog").open;
  const isNativeActivation = event.target.matches("button, a, summary") && [" ", "enter"].includes(key);
  if (isNativeActivation && event.repeat) event.preventDefault();
  if (isTyping || isNativeActivation || event.altKey || (hasModifier && event.key !== "z")) return;
  const globalBindings = { "/": () => (location.hash = buildLink("search")), u: undoLastChange };
  const bindings = $("#viewer").open ? getViewerKeyBindings() : { ...globalBindings, ...currentScreen.keyBindings };
  if (!Object.hasOwn(bindings, key)) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) bindings[key](); // auto-repeat would answer for unseen images
}

function renderIndexingProgress({ done, total, remaining_seconds: seconds }) {
  let estimate = "";
  if (seconds > 90) estimate = `, about ${formatNumber(seconds / 60)} minutes left`;
  else if (seconds) estimate = `, about ${formatNumber(seconds)} s left`;
  const isEncoding = total > 0 && done < total;
  setChildren(
    $("main"),
    createNotice(
      isEncoding ? "Encoding your images" : "Getting ready",
      isEncoding ? `${formatNumber(done)} of ${formatNumber(total)}${estimate}` : "Loading the tagger and scoring the images",
      h("progress", isEncoding ? { max: total, value: done } : {}),
      h("p.hint", {}, "Each image is encoded only once, so the next start is faster."),
    ),
  );
}

async function startApp() {
  try {
    await refreshState();
    if (store.state.phase === "failed") throw new Error(store.state.error);
  } catch (error) {
    const retryButton = createButton("", "Try again", null, startApp);
    return setChildren($("main"), createNotice("The review could not be opened", error.message, retryButton));
  }
  if (store.state.phase !== "ready") {
    renderIndexingProgress(store.state);
    return setTimeout(startApp, STARTUP_POLL_INTERVAL_MS);
  }
  document.body.classList.remove("starting");
  renderedState = JSON.stringify(store.state);
  $("#save").onclick = createExclusiveHandler(saveTagger);
  $("#undo").onclick = undoLastChange;
  $("#filter").oninput = renderLayout;
  store.addEventListener("change", handleStateChange);
  actionEvents.addEventListener("idle", renderUndoBar);
  actionEvents.addEventListener("idle", synchronizeState);
  addEventListener("keydown", handleKeyDown);
  addEventListener("hashchange", mountScreen);
  addEventListener("focus", synchronizeState);
  mountScreen();
  setTimeout(pollState, POLL_INTERVAL_MS);
}

addEventListener("click", suppressUnintendedClick, { capture: true });
startApp();
