// The label page: adds moments and questions to any video in the directory.

import {
  clearTransientStatuses,
  enqueueAction,
  reportIgnoredInput,
  reportInvalidInput,
} from "./actions.js";
import { getJson, postJson } from "./api.js";
import {
  createButton,
  createCommandBlock,
  createElement,
  createEmptyState,
  createErrorMessage,
  createField,
  createForm,
  createTab,
  createVideoPlaceholder,
  setChildren,
} from "./dom.js";
import { bindShortcuts } from "./keyboard.js";
import { PagedList } from "./paged_list.js";
import { Player } from "./player.js";
import { createActionButton } from "./pointer.js";
import { formatCount, formatLabel, formatWindow, parseOptionList } from "./text.js";
import { Timeline } from "./timeline.js";
import { createVideoPicker } from "./video_picker.js";
import { NUDGE_KEYS, WindowEditor } from "./window_editor.js";

const DEFAULT_WINDOW_SECONDS = 5;

const removedLabels = []; // The undo stack. It persists across navigation within the app.
let addedLabelCount = 0; // Gives the status line of each added label a unique key.

/**
 * Renders the label page.
 * @param {import("./main.js").PageContext} context
 */
export function showLabelPage({ root, overview, state, saveState, signal }) {
  if (!overview.videoDirectory)
    return setChildren(root, createEmptyState("No videos to label", "vidsift serve VIDEOS"));
  const player = new Player(signal);
  const timeline = new Timeline(player, { loop: true, isZoomedOut: true });
  const editor = new WindowEditor(timeline, "window");
  const createInput = (placeholder, properties) =>
    createElement("input", { placeholder, required: true, ...properties });
  const queryInput = createInput("A person opens a door", { value: state.query ?? "" });
  const questionInput = createInput("What does the person open?");
  const answerInput = createInput("a door");
  const wrongAnswersInput = createInput("a box | a window", { required: false });
  const evidenceCheckbox = createElement("input", { type: "checkbox" });
  const heading = createElement(".bar");
  const fields = createElement(".texts");
  const fileSummaries = createElement("div");
  const placeholder = createVideoPlaceholder("Select a video to label.");
  const stage = createElement("section.card.stage.idle", placeholder);
  const addButton = createElement("button.primary", "Add the label");
  const labelForm = createForm(".card.panel", submitLabel, fields, editor.element, addButton);
  const undoButton = createActionButton("Undo remove", undoRemoval, { key: "U", style: "more" });
  const labelList = new PagedList("div", {
    fetchPage: (page) => getJson("/api/labels", { video, ...page }),
    renderItem: renderLabelRow,
    onLoad: handleLabelsLoaded,
    onError: () => (labelCard.hidden = false),
  });
  const labelCard = createElement(".card.file", fileSummaries, labelList.element, undoButton);
  const pendingRemovalQids = new Set();
  let video = null;
  let isQuestion = false;
  let labeledWindows = [];
  let displayedFilesJson;

  labelForm.hidden = true;
  labelCard.hidden = true;
  undoButton.hidden = !removedLabels.length;
  const picker = createVideoPicker(({ path_id: pathId }) => openVideo(pathId));
  const sidebar = createElement("section.side", labelForm, labelCard, picker);
  setChildren(root, createElement(".columns.label", stage, sidebar));
  const shortcuts = {
    " ": () => player.togglePlayback(),
    t: () => getTextInputs()[0].select(),
    u: undoRemoval,
    ...editor.shortcuts,
  };
  bindShortcuts(signal, shortcuts, NUDGE_KEYS);
  editor.onChange = () => (evidenceCheckbox.checked ||= isQuestion);
  addButton.addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault(); // A double-click submits the form once.
  });
  selectTab(false);
  const [start, end] = [state.start, state.end].map(roundToHundredths);
  if (state.video) openVideo(state.video, end > start ? [start, end] : null);
  else labelList.loadFirstPage();

  function getTextInputs() {
    return isQuestion ? [questionInput, answerInput, wrongAnswersInput] : [queryInput];
  }

  function selectTab(showsQuestion) {
    isQuestion = showsQuestion;
    const tabs = createElement(
      ".bar",
      createTab("Moment", !isQuestion, () => selectTab(false)),
      createTab("Question", isQuestion, () => selectTab(true)),
    );
    if (!isQuestion) return setChildren(fields, tabs, createField("Query", queryInput));
    setChildren(
      fields,
      tabs,
      createField("Question", questionInput),
      createField("Answer", answerInput),
      createField("Wrong answers, for multiple choice", wrongAnswersInput),
      createElement("label.check", evidenceCheckbox, "Save the window as evidence"),
    );
  }

  async function openVideo(videoId, window = null) {
    video = videoId;
    labeledWindows = [];
    saveState({ video, query: null, start: window?.[0], end: window?.[1] });
    clearTransientStatuses();
    stage.classList.remove("idle");
    if (!heading.isConnected) setChildren(stage, heading, player.element, timeline.element);
    setChildren(heading, createElement("h3", video));
    setChildren(timeline.element);
    stage.scrollIntoView({ block: "nearest" });
    labelForm.hidden = true;
    editor.setInitialWindow(null, Infinity);
    labelList.loadFirstPage();
    const { duration, errorMessage, pathId } = await player.openVideo({ video });
    if (errorMessage) return;
    // A link may have a short ID, which can refer to another file once files are added.
    if (pathId !== video) return openVideo(pathId, window);
    labelForm.hidden = false;
    const defaultEnd = roundToHundredths(Math.min(DEFAULT_WINDOW_SECONDS, duration));
    editor.setInitialWindow(window ?? [0, defaultEnd], duration);
    renderTracks();
    player.playWindow(window, { loop: true });
  }

  function renderTracks() {
    if (!editor.window) return;
    const tracks = [{ name: "labeled", style: "given", windows: labeledWindows }, editor.track];
    timeline.renderTracks(player.metadata.duration, tracks, editor.window);
  }

  function handleLabelsLoaded({ files, windows }) {
    labeledWindows = windows;
    renderTracks();
    labelCard.hidden = !files.length && !removedLabels.length;
    if (JSON.stringify(files) === displayedFilesJson) return;
    displayedFilesJson = JSON.stringify(files);
    setChildren(fileSummaries, files.map(renderFileSummary));
  }

  function renderLabelRow(row) {
    const label = parseLabelRow(row);
    const text = formatLabel({ ...label, window: null });
    const playLabel = () => player.playWindow(label.window, { loop: true });
    return createElement(
      ".row",
      createElement("span", { title: text }, text),
      label.window && createButton(formatWindow(label.window), playLabel, { style: "plain" }),
      createActionButton("Remove", () => removeLabel(row), { style: "plain" }),
    );
  }

  /** Queues the label, and clears the fields so that the next can be typed during the save. */
  function submitLabel() {
    const hasWindow = !isQuestion || evidenceCheckbox.checked;
    let window;
    try {
      window = hasWindow ? editor.getValidWindow() : null;
    } catch (error) {
      return reportInvalidInput(error.message);
    }
    const inputs = getTextInputs();
    const texts = inputs.map((input) => input.value);
    const [text, answer, wrongAnswers] = texts;
    const labelFields = isQuestion
      ? { question: text, answer, wrong: parseOptionList(wrongAnswers) }
      : { query: text };
    const request = { video, window, ...labelFields };
    for (const input of inputs) input.value = "";
    evidenceCheckbox.checked = false;
    if (inputs.includes(document.activeElement)) inputs[0].focus();

    /** Refills the form. Returns false if it has been closed or holds another label. */
    function restoreFields() {
      const isUnchanged =
        !signal.aborted &&
        video === request.video &&
        inputs[0].isConnected &&
        inputs.every((input) => !input.value) &&
        (!window || String(editor.window) === String(window));
      if (!isUnchanged) return false;
      for (const [index, input] of inputs.entries()) input.value = texts[index];
      evidenceCheckbox.checked = isQuestion && hasWindow;
      return true;
    }

    addedLabelCount += 1;
    const action = {
      key: `add ${addedLabelCount}`,
      description: formatLabel({ text, answer, window }),
      async execute() {
        await postJson("/api/labels/add", request);
        return { title: "Saved" };
      },
      getFailureStatus() {
        if (restoreFields()) return { state: "rejected" };
        return { buttons: [createActionButton("Retry", () => runAction(action))] };
      },
    };
    runAction(action);
  }

  async function removeLabel(row) {
    if (pendingRemovalQids.has(row.qid)) return;
    pendingRemovalQids.add(row.qid);
    const text = formatLabel(parseLabelRow(row));
    const undoEntry = { row, isRemoved: false };
    removedLabels.push(undoEntry);
    await runAction({
      key: `remove ${row.qid}`,
      description: `removal of ${text}`,
      async execute() {
        await postJson("/api/labels/remove", { kind: row.kind, qid: row.qid });
        undoEntry.isRemoved = true;
        return { title: "Removed", text };
      },
      getFailureStatus(error) {
        // Without an HTTP status, the label may have been removed and the response lost.
        undoEntry.isRemoved = !error.status;
        if (error.status && removedLabels.includes(undoEntry))
          removedLabels.splice(removedLabels.indexOf(undoEntry), 1);
        return {};
      },
    });
    pendingRemovalQids.delete(row.qid);
  }

  function undoRemoval() {
    const undoEntry = removedLabels.pop();
    if (!undoEntry) return reportIgnoredInput("there is no removal to undo.");
    const { row } = undoEntry;
    runAction({
      key: `restore ${row.qid}`,
      description: formatLabel(parseLabelRow(row)),
      async execute() {
        if (!undoEntry.isRemoved)
          return { state: "ignored", title: "Ignored", text: "nothing to undo." };
        await postJson("/api/labels/restore", { kind: row.kind, qid: row.qid });
        return { title: "Restored" };
      },
      getFailureStatus(error) {
        // After status 400, another attempt would fail too.
        if (error.status !== 400) removedLabels.push(undoEntry);
        return {};
      },
    });
  }

  /** Queues `action`, and reloads the list of labels once it has finished. */
  async function runAction(action) {
    await enqueueAction(action);
    if (signal.aborted) return;
    await labelList.reloadItems();
    undoButton.hidden = !removedLabels.length;
  }
}

function roundToHundredths(seconds) {
  return Math.round(100 * seconds) / 100;
}

/** Returns the {text, answer, window} of a row of any label file. */
function parseLabelRow({ query, question, answer, answer_text: answerText, start, end }) {
  const window = start && end ? [Number(start), Number(end)] : null;
  return { text: query ?? question, answer: answer ?? answerText, window };
}

function renderFileSummary({ file, count, command, error }) {
  if (error) return createErrorMessage(error);
  return createElement(
    "details",
    createElement("summary", `${formatCount(count, "label")} in ${file.split("/").at(-1)}`),
    createElement("p.notes", "To build a dataset from this file, run:"),
    createCommandBlock(command),
  );
}
