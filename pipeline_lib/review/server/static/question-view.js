// A yes-or-no question about one image, as the Teach and List screens show it.

import { createExclusiveHandler } from "./actions.js";
import { getImageUrl } from "./api.js";
import { createButton, formatCount, h, setChildren } from "./dom.js";
import { describeAnswer, submitAnswers } from "./history.js";
import { createImageView } from "./viewer.js";

// `loadQuestion(previousQuestion)` must display the next question, or a notice if there is none.
// `describeQuestion(question)` may return a line to show under the heading.
export function createQuestionView(root, { screen, loadQuestion, showError, describeQuestion = () => null }) {
  let question = null; // null unless one is displayed
  let imageView = null;
  let updateCount = 0;

  const createAnswerHandler = (value) =>
    createExclusiveHandler(async () => {
      if (!question) return;
      const answeredQuestion = question;
      const description = describeAnswer(value, question.tag, question.image);
      await submitAnswers({ [question.image.id]: value }, { screen, tag: question.tag, description, question });
      await loadQuestion(answeredQuestion).catch(showError);
    });
  const [answerYes, answerNo, skipQuestion] = [true, false, "skip"].map(createAnswerHandler);

  // Stops accepting answers, and returns a function that is true until a later update begins.
  function beginUpdate() {
    question = null;
    const updateIndex = ++updateCount;
    return () => updateIndex === updateCount;
  }

  async function renderQuestion(nextQuestion) {
    const isLatest = beginUpdate();
    const nextView = createImageView(nextQuestion.image, nextQuestion.tag);
    await nextView.loaded;
    if (!isLatest()) return;
    question = nextQuestion;
    imageView = nextView;
    const isNewTag = root.querySelector("mark")?.textContent !== question.tag;
    const alternativesHint = question.alternative_count > 0 && `A yes also rules out ${formatCount(question.alternative_count, "alternative")}.`;
    setChildren(
      root,
      h("h1", { ariaLive: "polite" }, "Does this image show ", h(isNewTag ? "mark.changed" : "mark", {}, question.tag), "?"),
      h("p.hint", {}, question.description ?? alternativesHint),
      describeQuestion(question),
      imageView.element,
      h(
        "div.actions",
        {},
        createButton(".big.no", "No", "N", answerNo),
        createButton(".big.yes", "Yes", "Y", answerYes),
        createButton(".quiet", "Skip", "S", skipQuestion),
      ),
    );
    for (const image of question.upcoming) new Image().src = getImageUrl(image, "large"); // warms the server's cache
  }

  const screenHandlers = {
    keyBindings: { y: answerYes, n: answerNo, s: skipQuestion, e: () => imageView?.toggleEvidence() },
    // A displayed question is never replaced, because the user may be about to answer it.
    refresh: () => question ?? loadQuestion(),
    handleUndo: (change) => renderQuestion(change.question),
  };
  return { beginUpdate, renderQuestion, screenHandlers };
}
