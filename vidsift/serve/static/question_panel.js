// The search page's form for asking a QA run about the open video.

import { postJson } from "./api.js";
import {
  createButton,
  createElement,
  createErrorMessage,
  createForm,
  createSelect,
  createSpinner,
  setChildren,
} from "./dom.js";
import { formatWindow, parseOptionList } from "./text.js";
import { createLatestPromiseFilter } from "./timing.js";

/**
 * Creates the question form and its list of answers.
 * @param {string[]} modelNames The QA runs. The first is the default.
 * @param {(window: number[]) => void} showEvidence Plays the [start, end] that supports an answer.
 * @returns {{element: HTMLElement, setVideo: (videoId: ?string) => void}} `setVideo` sets the
 *   video that questions are about, or hides the panel for null.
 */
export function createQuestionPanel(modelNames, showEvidence) {
  let model = modelNames[0];
  let video = null;
  const keepLatest = createLatestPromiseFilter();
  const answerList = createElement(".answers");
  const questionInput = createElement("input", {
    required: true,
    placeholder: "Ask about this video",
    ariaLabel: "Question",
  });
  const optionsInput = createElement("input", {
    placeholder: "Options (optional): red | green",
    ariaLabel: "Options",
  });
  const form = createForm(
    ".bar",
    submitQuestion,
    questionInput,
    optionsInput,
    modelNames.length > 1 && createSelect("QA run", modelNames, model, (name) => (model = name)),
    createElement("button", "Ask"),
  );
  const element = createElement(".card.ask", form, answerList);

  async function submitQuestion() {
    setChildren(answerList, createSpinner("Answering"));
    const question = questionInput.value;
    const options = parseOptionList(optionsInput.value);
    try {
      const request = postJson("/api/ask", { model, video, question, options });
      const { answers } = await keepLatest(request);
      setChildren(answerList, answers.map(renderAnswer));
      if (answers[0].evidence) showEvidence(answers[0].evidence.slice(0, 2));
    } catch (error) {
      setChildren(answerList, createErrorMessage(error));
    }
  }

  function renderAnswer({ answer, probability, evidence }) {
    const playEvidence = () => showEvidence(evidence.slice(0, 2));
    const buttonOptions = { style: "plain", title: "Play the evidence" };
    return createElement(
      ".answer",
      createElement("b", answer),
      createElement("span", `${Math.round(100 * probability)}%`),
      evidence && createButton(formatWindow(evidence), playEvidence, buttonOptions),
    );
  }

  function setVideo(videoId) {
    element.hidden = !videoId;
    if (videoId === video) return;
    video = videoId;
    keepLatest(Promise.resolve()); // Discards any pending answer about the previous video.
    setChildren(answerList);
  }

  return { element, setVideo };
}
