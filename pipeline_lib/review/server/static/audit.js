// A blind check of a random sample of one tag's images.

import { createExclusiveHandler } from "./actions.js";
import { createOrderedLoader, getJson, postJson, token } from "./api.js";
import { createAuditReport } from "./audit-report.js";
import { createButton, createNotice, formatCount, h, setChildren, setDisabled, showToast } from "./dom.js";
import { createCard, createCardButton, createGridKeyBindings, createLegend } from "./grid.js";
import { discardChanges, submitAnswers } from "./history.js";
import { openViewer } from "./viewer.js";

const PAGE_SIZE = 12; // images
const MIN_VIEW_TIME_MS = 1000; // longer than the gap within a double click or a double key press
const MIN_VISIBLE_RATIO = 0.5;

export async function mountAudit(root, { tag }, showError) {
  // Unsaved marks, by image id: true or "skip". They survive navigation and a reload.
  const storageKey = `audit-marks ${token} ${tag}`;
  const marks = JSON.parse(sessionStorage.getItem(storageKey)) ?? {};
  let page = null; // null unless a sample is displayed

  function updateMarks(values) {
    for (const [id, value] of Object.entries(values)) {
      if (value === false) delete marks[id];
      else marks[id] = value;
    }
    sessionStorage.setItem(storageKey, JSON.stringify(marks));
  }

  const createRoundHandler = (restart) =>
    createExclusiveHandler(async () => {
      await postJson("audit", { tag, restart });
      if (restart) discardChanges((change) => change.screen === "audit" && change.tag === tag);
      await refresh().catch(showError);
    });

  async function saveAnswers(answers) {
    const ids = Object.keys(answers);
    const yesCount = Object.values(answers).filter((value) => value === true).length;
    const description = `Audit of “${tag}”: ${formatCount(ids.length, "image")}, ${yesCount} marked`;
    try {
      await submitAnswers(answers, { screen: "audit", tag, description, answers });
    } catch (error) {
      if (error.status === 409) await refresh();
      throw error;
    }
    updateMarks(Object.fromEntries(ids.map((id) => [id, false])));
    await refresh().catch(showError);
  }

  function render({ pending, report }) {
    const images = pending.slice(0, PAGE_SIZE);
    const key = images.map((image) => image.id).join();
    if (page?.key === key) return;
    if (page || images.length) root.parentElement?.scrollTo(0, 0);
    page = null;
    if (images.length) {
      const submitLabel = pending.length > PAGE_SIZE ? "Next" : "Finish";
      page = { key, ...renderSample(root, { tag, images, marks, submitLabel, updateMarks, saveAnswers }) };
    } else if (report) {
      setChildren(root, createAuditReport(tag, report, { extendAudit: createRoundHandler(false), restartAudit: createRoundHandler(true) }));
    } else {
      const text = "Look through a random sample of images, and mark those that show it. You will see how many of the tags are right, and how many images were missed.";
      setChildren(root, createNotice(`How good is “${tag}”?`, text, createButton(".primary", "Start the audit", null, createRoundHandler(true))));
    }
  }

  const refresh = createOrderedLoader(() => getJson("audit", { tag }), render);
  await refresh();
  const gridBindings = createGridKeyBindings(root, { " ": "toggle", y: "yes", n: "no", s: "skip", z: "open" });
  return {
    keyBindings: { ...gridBindings, enter: () => page?.submit() },
    refresh,
    handleUndo(change) {
      updateMarks(change.answers);
      return refresh().catch(showError);
    },
  };
}

// An unmarked image is saved as "no", so the page can be submitted only after every image has been visible.
function renderSample(root, { tag, images, marks, submitLabel, updateMarks, saveAnswers }) {
  const failedIds = new Set();
  const getAnswer = (image) => marks[image.id] ?? (failedIds.has(image.id) ? "skip" : false);
  const summary = h("span.hint");
  const cards = images.map(createAuditCard);

  function createAuditCard(image) {
    const setMark = (value) => {
      updateMarks({ [image.id]: value });
      renderMarks();
    };
    const toggleMark = (value) => setMark(marks[image.id] === value ? false : value);
    const [yes, no, skip] = [true, false, "skip"].map((value) => () => setMark(value));
    const choices = [[".no", "No", "N", no], [".yes", "Yes", "Y", yes], [".quiet", "Can’t tell", "S", skip]];
    const open = () => openViewer(image, { tag, choices, showsEvidence: false });
    const actions = { toggle: () => toggleMark(true), yes, no, skip: () => toggleMark("skip"), open };
    const toolbar = h("div.tools", {}, createCardButton("", "?", "Can’t tell", actions.skip), createCardButton("", "+", "Enlarge", open));
    const card = createCard(image, actions.toggle, h("span.tick"), toolbar);
    return Object.assign(card, { role: "checkbox", ariaLabel: image.name, actions });
  }

  function renderMarks() {
    const answers = images.map(getAnswer);
    for (const [index, answer] of answers.entries()) {
      cards[index].dataset.answer = answer;
      cards[index].ariaChecked = answer === "skip" ? "mixed" : answer;
    }
    const yesCount = answers.filter((answer) => answer === true).length;
    const noCount = answers.filter((answer) => answer === false).length;
    summary.textContent = `${yesCount} of ${images.length} marked. ${noCount} will be saved as no.`;
  }

  const thumbnailsSettled = Promise.all(
    cards.map((card, index) => {
      const thumbnail = card.querySelector("img");
      thumbnail.loading = "eager";
      return thumbnail.decode().catch(() => {
        failedIds.add(images[index].id);
        renderMarks();
      });
    }),
  );

  async function disableSubmitBriefly() {
    setDisabled(submitButton, true);
    await thumbnailsSettled;
    setTimeout(() => setDisabled(submitButton, false), MIN_VIEW_TIME_MS);
  }

  const unseenCards = new Set(cards);
  const submit = createExclusiveHandler(async () => {
    if (submitButton.ariaDisabled) return;
    if (unseenCards.size === 0) return saveAnswers(Object.fromEntries(images.map((image) => [image.id, getAnswer(image)])));
    showToast(`Not saved yet: check the other ${formatCount(unseenCards.size, "image")} of this page first.`);
    cards.find((card) => unseenCards.has(card)).scrollIntoView({ block: "start" });
    disableSubmitBriefly();
  });
  const submitButton = createButton(".primary", submitLabel, "Enter", submit);
  const submitBar = h("div.submit", {}, summary, submitButton);

  renderMarks();
  disableSubmitBriefly();
  setChildren(
    root,
    h("div.heading", {}, h("h1", {}, "Click every image that shows ", h("mark", {}, tag))),
    createLegend({ "←→": "move", Space: "mark", S: "can’t tell", Z: "enlarge" }),
    h("ul.grid", {}, cards),
    submitBar,
  );
  observeVisibility(cards, root.parentElement, submitBar.offsetHeight, (card) => unseenCards.delete(card));
  return { submit };
}

// Calls `onVisible` once for each card. The bottom `coveredHeight` pixels of `container` count as hidden.
function observeVisibility(cards, container, coveredHeight, onVisible) {
  const handleEntries = (entries) => {
    for (const entry of entries.filter(({ intersectionRatio }) => intersectionRatio >= MIN_VISIBLE_RATIO)) {
      onVisible(entry.target);
      observer.unobserve(entry.target);
    }
  };
  const observer = new IntersectionObserver(handleEntries, { root: container, rootMargin: `0px 0px ${-coveredHeight}px`, threshold: MIN_VISIBLE_RATIO });
  for (const card of cards) observer.observe(card);
}
