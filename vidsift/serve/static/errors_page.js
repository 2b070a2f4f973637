// The errors page: a run's predictions beside the ground truth, lowest score first.

import { buildUrl, getJson } from "./api.js";
import {
  createElement,
  createErrorMessage,
  createField,
  createFilterInput,
  createSelect,
  createSpinner,
  createTag,
  setChildren,
} from "./dom.js";
import { bindShortcuts } from "./keyboard.js";
import { PagedList } from "./paged_list.js";
import { Player } from "./player.js";
import { createNoRunCard, createRunSelector } from "./run_selector.js";
import { formatCount, formatCssPercent, formatNumber, formatWindow, parseSeconds } from "./text.js";
import { createHeatmap, Timeline } from "./timeline.js";

// The captions of the two length filters, by query parameter.
const LENGTH_FILTER_CAPTIONS = { shortest: "From", longest: "To" };

/**
 * Renders the errors page.
 * @param {import("./main.js").PageContext} context
 */
export async function showErrorsPage({ root, overview, state, saveState, signal }) {
  if (!overview.runNames.length) return setChildren(root, createNoRunCard("No run to inspect"));
  const { run, heading } = createRunSelector("#errors", overview.runNames, state.run);
  const player = new Player(signal);
  const timeline = new Timeline(player, { loop: true });
  const titleBar = createElement(".bar");
  const answerTracks = createElement("div");
  const summary = createElement("h3");
  const stage = createElement(
    "section.card.stage",
    titleBar,
    player.element,
    timeline.element,
    answerTracks,
  );

  // The first request has no filter, so that an invalid filter in the URL can be corrected.
  setChildren(root, createElement(".bar.top", heading), createSpinner("Reading the predictions"));
  let metadata;
  try {
    metadata = await getJson("/api/errors", { run, split: state.split, page_size: 0 });
  } catch (error) {
    saveState({ split: null });
    return setChildren(root, createElement(".bar.top", heading), createErrorMessage(error));
  }
  if (signal.aborted) return;
  const { splits, split, types, unit } = metadata;
  const createInput = (name, properties) =>
    createFilterInput(applyFilters, { value: state[name] ?? "", ...properties });
  const selectedType = types.includes(state.type) ? state.type : "";
  const filterInputs = {
    text: createInput("text", { type: "search", placeholder: "Words or a video ID" }),
    type: createSelect("Type", ["", ...types], selectedType, applyFilters, "All"),
    shortest: createInput("shortest", { className: "length" }),
    longest: createInput("longest", { className: "length" }),
  };
  const openSplit = (name) => (location.hash = buildUrl("#errors", { run, split: name }));
  const list = new PagedList(".predictions", {
    fetchPage: (page) => getJson("/api/errors", { run, split, ...parseFilters(), ...page }),
    renderItem: renderCard,
    getEmptyText: () => "No prediction matches these filters.",
    onLoad: renderSummary,
    onError: () => renderSummary(null),
    onSelect: openPrediction,
  });
  const filterBar = createElement(
    ".bar.top.filters",
    heading,
    splits.length > 1 && createField("Split", createSelect("Split", splits, split, openSplit)),
    createField("Text", filterInputs.text),
    types.length > 0 && createField("Type", filterInputs.type),
    createField(`From (${unit})`, filterInputs.shortest),
    createField(`To (${unit})`, filterInputs.longest),
  );
  const sidebar = createElement("section.side", createElement(".bar", summary), list.element);
  stage.hidden = true;
  setChildren(root, filterBar, createElement(".columns", stage, sidebar));
  bindShortcuts(signal, {
    " ": () => player.togglePlayback(),
    j: () => list.moveSelection(1),
    k: () => list.moveSelection(-1),
  });
  applyFilters();

  function getFilterTexts() {
    const entries = Object.entries(filterInputs);
    return Object.fromEntries(entries.map(([name, input]) => [name, input.value.trim() || null]));
  }

  /** Returns the filters as query parameters. Throws an Error if a length is invalid. */
  function parseFilters() {
    const filters = getFilterTexts();
    for (const [name, caption] of Object.entries(LENGTH_FILTER_CAPTIONS)) {
      if (filters[name] === null) continue;
      if (unit === "seconds") filters[name] = parseSeconds(filters[name], caption);
      else if (!/^\d+$/.test(filters[name]))
        throw new Error(`${caption} must be a number of words, not "${filters[name]}".`);
    }
    return filters;
  }

  async function applyFilters() {
    saveState(getFilterTexts());
    const isLoaded = await list.loadFirstPage();
    if (isLoaded && !signal.aborted) list.selectItem(0);
  }

  /** Displays the count and mean score in `page`, which is null if the list failed to load. */
  function renderSummary(page) {
    stage.hidden = !page?.count;
    if (stage.hidden) player.seekToTime(0, { play: false });
    if (!page) return setChildren(summary);
    const { count, missing_count: missingCount, mean, metric } = page;
    setChildren(
      summary,
      `${formatCount(count - missingCount, "prediction")} on ${split}`,
      missingCount > 0 && ` (${formatNumber(missingCount)} missing)`,
      mean !== null && createElement("small", ` ${metric} ${mean.toFixed(1)}, worst first`),
    );
  }

  function renderCard({ text, video, type, score, grade, duration, tracks, clip }) {
    const tags = createElement(
      ".tags",
      createTag(grade, score >= 50 ? "good" : "bad"),
      type && createTag(type),
      clip && createTag(`clip ${formatWindow(clip)}`, "note"),
      createElement("small", video),
    );
    const trackRows = tracks.map((track) => renderStaticTrack(track, duration));
    return createElement(
      "button.card.prediction",
      { type: "button", onclick: () => stage.scrollIntoView({ block: "nearest" }) },
      createElement("h3", text),
      tags,
      createElement(".tracks", trackRows),
    );
  }

  async function openPrediction({ text, video, duration: datasetDuration, tracks, clip }) {
    setChildren(titleBar, createElement("h3", text), createElement("small", video));
    const answerRows = tracks
      .filter((track) => track.text)
      .map((track) => renderStaticTrack(track));
    setChildren(answerTracks, createElement(".tracks", answerRows));
    setChildren(timeline.element);
    const metadata = await player.openVideo({ video, run });
    const duration = metadata.duration || datasetDuration;
    const timelineTracks = buildTimelineTracks(tracks, clip);
    const windows = timelineTracks.flatMap((track) => track.windows);
    if (duration) timeline.renderTracks(duration, timelineTracks, getEnclosingWindow(windows));
    player.playWindow(windows[0], { loop: true });
  }
}

/** Returns a track for `clip`, one for each of `tracks` with windows, and one for each heatmap. */
function buildTimelineTracks(tracks, clip) {
  const timelineTracks = clip ? [{ name: "clip", style: "given", windows: [clip] }] : [];
  for (const track of tracks)
    if (track.windows.length) timelineTracks.push({ ...track, intensities: [] });
  for (const track of tracks) {
    const name = track.windows.length ? "saliency" : track.name;
    if (track.intensities.length) timelineTracks.push({ ...track, name, windows: [] });
  }
  return timelineTracks.length ? timelineTracks : [{ name: "video", style: "model", windows: [] }];
}

/** Returns the shortest window that contains all `windows`, or null if there are none. */
function getEnclosingWindow(windows) {
  if (!windows.length) return null;
  const starts = windows.map(([start]) => start);
  const ends = windows.map(([, end]) => end);
  return [Math.min(...starts), Math.max(...ends)];
}

/** Returns the grid cells of one non-interactive track, with the same markup as in a report. */
function renderStaticTrack({ name, style, windows, intensities, text }, duration) {
  const caption = createElement("small", name);
  if (text) return [caption, createElement(`span.words.${style}`, text)];
  const markers = (duration ? windows : []).map(([start, end]) => {
    const left = formatCssPercent(start / duration);
    const width = formatCssPercent((end - start) / duration);
    return createElement("i", { style: { left, width } });
  });
  return [
    caption,
    createElement(`.track.${style}`, markers.length ? markers : createHeatmap(intensities)),
    createElement("small.times", windows[0] && formatWindow(windows[0])),
  ];
}
