// Asks the most informative question, one at a time.

import { createExclusiveHandler } from "./actions.js";
import { getJson } from "./api.js";
import { createButton, createNotice, formatCount, h, setChildren } from "./dom.js";
import { createQuestionView } from "./question-view.js";
import { buildLink } from "./router.js";
import { findTag, refreshState, store } from "./store.js";

export async function mountTeach(root, { tag }, showError) {
  let asksWhenDone = Boolean(findTag(tag)?.done);
  const view = createQuestionView(root, { screen: "teach", loadQuestion, showError });

  const keepAnswering = createExclusiveHandler(() => {
    asksWhenDone = true;
    return loadQuestion();
  });

  // Reads the same state as the sidebar, so that the two cannot disagree.
  const isDone = () => (tag ? findTag(tag)?.done : store.state.tags.every((status) => status.done));

  async function loadQuestion() {
    const isLatest = view.beginUpdate();
    const response = await getJson("question", { tag });
    if (!response.image || response.done) await refreshState();
    if (!isLatest()) return;
    if (response.image && (asksWhenDone || !response.done || !isDone())) await view.renderQuestion(response);
    else renderCompletion(Boolean(response.image));
  }

  function renderCompletion(hasQuestions) {
    const actions = h(
      "div.actions",
      {},
      h("a.button.primary", { href: buildLink("audit", { tag }) }, "See how good it is"),
      tag ? h("a.button", { href: buildLink("teach") }, "Other tags") : h("a.button", { href: buildLink("browse") }, "Browse the tags"),
      hasQuestions && createButton("", "Keep answering", null, keepAnswering),
    );
    if (hasQuestions) {
      setChildren(root, createNotice(tag ? `“${tag}” is done` : "Every tag is done", "More answers would change little.", actions));
      return;
    }
    let text = "Every image has been answered or skipped.";
    if (store.state.held_out_count) {
      text += ` That excludes the project’s ${formatCount(store.state.held_out_count, "evaluation image")}, which must not train the tagger.`;
    }
    setChildren(root, createNotice(tag ? `No questions left about “${tag}”` : "No questions left", text, actions));
  }

  await loadQuestion();
  return view.screenHandlers;
}
