// The search page: the best moments for a query. The search is repeated as more videos are indexed.

import { getJson, postJson } from "./api.js";
import {
  createElement,
  createEmptyState,
  createErrorMessage,
  createForm,
  createProgressBar,
  createSelect,
  createSpinner,
  createTag,
  setChildren,
} from "./dom.js";
import { bindShortcuts } from "./keyboard.js";
import { waitForPointerRelease } from "./pointer.js";
import { formatCount, formatNumber, formatWindow } from "./text.js";
import { createLatestPromiseFilter } from "./timing.js";
import { createVideoCard, createVideoPicker } from "./video_picker.js";
import { VideoViewer } from "./video_viewer.js";

const POLL_INTERVAL_MILLISECONDS = 700;

/**
 * Renders the search page.
 * @param {import("./main.js").PageContext} context
 */
export function showSearchPage({ root, overview, state, saveState, signal }) {
  if (!overview.videoDirectory) {
    const command = "vidsift serve VIDEOS --run RUN";
    return setChildren(root, createEmptyState("No directory to search", command));
  }
  const modelNames = overview.searchModelNames;
  let model = modelNames.includes(state.model) ? state.model : modelNames[0];
  let progress; // The last response of /api/library.
  let pollTimer;
  // The submitted query. Its `libraryKey` identifies the library's state when it was last sent,
  // and its `openMomentKey` identifies the result that is open in the viewer.
  let activeSearch = null;
  const keepLatestProgress = createLatestPromiseFilter();
  const queryInput = createElement("input.query", {
    value: state.query ?? "",
    enterKeyHint: "search",
    placeholder: "Describe a moment, such as: a person opens a door",
    ariaLabel: "Query",
  });
  const searchForm = createForm(
    ".bar.search",
    submitQuery,
    queryInput,
    modelNames.length > 1 && createSelect("Model", modelNames, model, changeModel, "Training-free"),
    createElement("button.primary", "Search"),
  );
  const progressElement = createElement(".status");
  const resultsElement = createElement("div");
  const viewer = new VideoViewer(overview.qaModelNames, signal);
  const sidebar = createElement("section.side", viewer.questionPanel?.element, resultsElement);
  setChildren(
    root,
    searchForm,
    progressElement,
    createElement(".columns", viewer.element, sidebar),
  );
  bindShortcuts(signal, {
    " ": () => viewer.player.togglePlayback(),
    "/": () => queryInput.select(),
  });
  queryInput.focus();
  startIndexing();

  function changeModel(name) {
    model = name;
    saveState({ model });
    startIndexing();
  }

  function startIndexing() {
    progress = { state: "loading", searchable: 0 };
    pollProgress(postJson("/api/library", { model }));
    submitQuery();
  }

  function isIndexing() {
    return ["loading", "reading"].includes(progress.state);
  }

  /** Displays the progress that `request` resolves to, and polls until indexing has ended. */
  async function pollProgress(request) {
    clearTimeout(pollTimer);
    const getFailedProgress = (error) => ({ ...progress, state: "failed", error: error.message });
    progress = await keepLatestProgress(request.catch(getFailedProgress));
    if (signal.aborted) return;
    setChildren(progressElement, renderProgress(progress));
    updateResults();
    if (!isIndexing()) return;
    pollTimer = setTimeout(() => {
      if (!signal.aborted) pollProgress(getJson("/api/library", { model }));
    }, POLL_INTERVAL_MILLISECONDS);
  }

  function submitQuery() {
    const query = queryInput.value.trim();
    saveState({ query: query || null });
    if (query) {
      activeSearch = { query, isRunning: false, libraryKey: null, openMomentKey: null };
      updateResults();
    } else {
      activeSearch = null;
      const picker = createVideoPicker(({ name }) => viewer.openVideo({ video: name }));
      setChildren(resultsElement, picker);
    }
  }

  /** Sends the search, unless it is running or the library is unchanged since it was last sent. */
  async function updateResults() {
    const search = activeSearch;
    const isPartial = isIndexing();
    const libraryKey = `${progress.searchable} ${isPartial}`;
    if (!search || search.isRunning || search.libraryKey === libraryKey) return;
    if (!progress.searchable)
      return setChildren(resultsElement, isPartial && createSpinner("Waiting for the first video"));
    const isFirstRequest = search.libraryKey === null;
    if (isFirstRequest) setChildren(resultsElement, createSpinner("Searching"));
    search.isRunning = true;
    search.libraryKey = libraryKey;
    const request = postJson("/api/search", { model, query: search.query });
    const response = await request.catch((error) => error);
    await waitForPointerRelease();
    if (signal.aborted || search !== activeSearch) return;
    search.isRunning = false;
    if (isFirstRequest) viewer.closeVideo();
    if (response instanceof Error) setChildren(resultsElement, createErrorMessage(response));
    else renderResults(response, isPartial);
    updateResults();
  }

  function renderResults({ moments, searched: videoCount }, isPartial) {
    const matchingCards = moments.filter((moment) => moment.is_match).map(renderMoment);
    const otherCards = moments.filter((moment) => !moment.is_match).map(renderMoment);
    const hasMatches = matchingCards.length > 0;
    const title = createElement(
      "h3",
      hasMatches ? "Best moments" : "Nothing matches",
      isPartial && " so far",
      createElement("small", ` “${activeSearch.query}” in ${formatScope(videoCount, isPartial)}`),
    );
    const otherTitle = createElement("h3", hasMatches ? "Weaker candidates" : "Closest moments");
    setChildren(
      resultsElement,
      createElement(".bar", title),
      hasMatches && createElement(".results.matching", matchingCards),
      otherCards.length > 0 && [
        createElement(".bar.divider", otherTitle),
        createElement(".results.weak", otherCards),
      ],
    );
    if (activeSearch.openMomentKey === null) matchingCards[0]?.click();
  }

  function renderMoment({ video, start, end, score, is_match: isMatch }) {
    const momentKey = `${video} ${start} ${end}`;
    const scoreTag = createTag(`score ${score.toFixed(2)}`, isMatch ? "good" : "");
    scoreTag.title = "The window's expected IoU, times the probability that the event is present";
    const card = createVideoCard(
      { video, time: (start + end) / 2 },
      createElement("b", video),
      createElement("small", formatWindow([start, end])),
      scoreTag,
    );
    card.ariaCurrent = String(momentKey === activeSearch.openMomentKey);
    card.onclick = () => {
      activeSearch.openMomentKey = momentKey;
      for (const resultCard of resultsElement.querySelectorAll(".result"))
        resultCard.ariaCurrent = String(resultCard === card);
      viewer.openVideo({ video, window: [start, end], model, query: activeSearch.query });
    };
    return card;
  }
}

/** Returns a phrase for the searched videos, such as "4 videos" or "the first 2 videos". */
function formatScope(videoCount, isPartial) {
  if (!isPartial) return formatCount(videoCount, "video");
  return videoCount === 1 ? "the first video" : `the first ${formatCount(videoCount, "video")}`;
}

/** Returns the elements that display `progress`, a response of /api/library. */
function renderProgress(progress) {
  if (progress.state === "loading") return createSpinner("Loading the model");
  if (progress.state === "failed") return createErrorMessage(progress.error);
  const { read: processedCount, to_read: totalCount, current: currentVideo } = progress;
  const { searchable: searchableCount, skipped: skippedCount, examples } = progress;
  const elements = [];
  if (progress.state === "reading" && processedCount < totalCount) {
    const position = `${formatNumber(processedCount + 1)} of ${formatNumber(totalCount)}`;
    elements.push(createSpinner(`Encoding ${position}: ${currentVideo}`));
    elements.push(createProgressBar(processedCount / totalCount));
  }
  let summary = `${formatCount(searchableCount, "video")} searchable`;
  if (skippedCount > 0)
    summary += `. ${formatNumber(skippedCount)} cannot be read, such as ${examples.join(", ")}`;
  return [...elements, createElement("span", summary)];
}
