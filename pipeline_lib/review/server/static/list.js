// Goes through a question list: probable label errors, or uncertain tags.

import { createExclusiveHandler } from "./actions.js";
import { getJson } from "./api.js";
import { createButton, createNotice, formatNumber, formatPercent, h, setChildren } from "./dom.js";
import { createQuestionView } from "./question-view.js";
import { buildLink } from "./router.js";
import { store } from "./store.js";

export async function mountList(root, params, showError) {
  let isRepeating = false; // whether answered and skipped questions are asked too
  const view = createQuestionView(root, { screen: "list", loadQuestion, showError, describeQuestion });

  const repeatList = createExclusiveHandler(() => {
    isRepeating = true;
    return loadQuestion();
  });

  async function loadQuestion(previousQuestion) {
    const isLatest = view.beginUpdate();
    const nextPosition = previousQuestion ? previousQuestion.position + 1 : 0;
    const response = await getJson("listed-question", { position: isRepeating ? nextPosition : null });
    if (!isLatest()) return;
    if (response.image) return await view.renderQuestion(response);
    isRepeating = false;
    const actions = h(
      "div.actions",
      {},
      h("a.button.primary", { href: buildLink("browse") }, "Browse the tags"),
      createButton("", "Go through the list again", null, repeatList),
    );
    setChildren(root, createNotice("The list is finished", `Every question is answered or skipped. The answers are in ${store.state.table}.`, actions));
  }

  await loadQuestion();
  return view.screenHandlers;
}

function describeQuestion({ label, probability, answer, remaining_count: remainingCount }) {
  const formatAnswer = (value) => (value ? "yes" : "no");
  const parts = [
    label !== null && `Label: ${formatAnswer(label)}`,
    probability !== null && `Model: ${formatPercent(probability)}`,
    answer !== null && `Saved answer: ${formatAnswer(answer)}`,
    `${formatNumber(remainingCount)} left`,
  ];
  return h("p.hint.question-details", {}, parts.filter(Boolean).join(" · "));
}
