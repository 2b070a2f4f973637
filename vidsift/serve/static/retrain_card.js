// Displays the command that retrains a run with its verdicts, or the reason why there is none.

import { postJson } from "./api.js";
import { createCommandBlock, createElement, createErrorMessage, setChildren } from "./dom.js";
import { waitForPointerRelease } from "./pointer.js";
import { createLatestPromiseFilter, debounceCallback } from "./timing.js";

const REFRESH_DELAY_MILLISECONDS = 300;

/**
 * Creates the card, which is empty while `run` has no verdict.
 * @param {string} run
 * @returns {{element: HTMLElement, scheduleRefresh: () => void}}
 */
export function createRetrainCard(run) {
  const element = createElement("div");
  const keepLatest = createLatestPromiseFilter();
  let displayedJson;

  async function refreshCard() {
    const request = postJson("/api/retrain", { run }).catch((error) => ({ error: error.message }));
    const response = await keepLatest(request);
    await waitForPointerRelease();
    // Rendering the same command again would clear the user's text selection.
    if (JSON.stringify(response) === displayedJson) return;
    displayedJson = JSON.stringify(response);
    if (response.file) setChildren(element, renderCard(response));
    else setChildren(element, response.error && createErrorMessage(response.error));
  }

  refreshCard();
  return { element, scheduleRefresh: debounceCallback(refreshCard, REFRESH_DELAY_MILLISECONDS) };
}

function renderCard({ file, error, command, whole: isCompleteCommand, workdir }) {
  const fileNote = ["The verdicts are in ", createElement("code", file), ". "];
  if (error)
    return createElement(
      ".card.retrain",
      createElement("p.notes", fileNote),
      createErrorMessage(error),
    );
  const instruction = isCompleteCommand
    ? "To retrain with them, run:"
    : "To retrain, add these options to the run's original training command:";
  return createElement(
    ".card.retrain",
    createElement("p.notes", fileNote, instruction),
    createCommandBlock(command),
    createElement(
      "p.notes",
      "Then serve the new run with ",
      createElement("code", `--run ${workdir}`),
    ),
  );
}
