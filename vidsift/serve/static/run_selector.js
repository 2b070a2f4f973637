// Selects the run on the review and errors pages.

import { buildUrl } from "./api.js";
import { createElement, createEmptyState, createSelect } from "./dom.js";

/** Returns the card, with `title`, that replaces a page if the server has no run. */
export function createNoRunCard(title) {
  return createEmptyState(title, "vidsift serve VIDEOS --run RUN");
}

/**
 * Selects `requestedRun` if the server has it, and else the first run.
 * @param {string} pageHash The page's URL fragment, such as "#review".
 * @param {string[]} runNames
 * @param {string} [requestedRun]
 * @returns {{run: string, heading: HTMLElement}} `heading` is a drop-down list if there are
 *   several runs.
 */
export function createRunSelector(pageHash, runNames, requestedRun) {
  const run = runNames.includes(requestedRun) ? requestedRun : runNames[0];
  if (runNames.length === 1) return { run, heading: createElement("h2", run) };
  const openRun = (name) => (location.hash = buildUrl(pageHash, { run: name }));
  return { run, heading: createSelect("Run", runNames, run, openRun) };
}
