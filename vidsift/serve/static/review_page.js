// The review page: a run's audit, most suspicious label first.
//
// A verdict applies to the label and the field values that are on screen when it is submitted. The
// next label is displayed once the verdict is on disk.

import {
  clearStatus,
  clearTransientStatuses,
  enqueueAction,
  reportIgnoredInput,
  reportInvalidInput,
  setStatus,
} from "./actions.js";
import { buildUrl, getJson, postJson } from "./api.js";
import {
  createButton,
  createElement,
  createErrorMessage,
  createSpinner,
  setChildren,
} from "./dom.js";
import { bindShortcuts } from "./keyboard.js";
import { prefetchVideo } from "./player.js";
import { createActionButton, waitForPointerRelease } from "./pointer.js";
import { createRetrainCard } from "./retrain_card.js";
import { ReviewForm } from "./review_form.js";
import { ReviewSidebar } from "./review_sidebar.js";
import { createNoRunCard, createRunSelector } from "./run_selector.js";
import { formatLabel, formatNumber } from "./text.js";
import { NUDGE_KEYS } from "./window_editor.js";

const MAX_UNDO_DEPTH = 200;
const HTTP_CONFLICT = 409;

// Unsaved edits by `getEditKey`. They persist across navigation within the app.
const unsavedEdits = new Map();
// Dispatches "discard" after an edit is discarded, which can happen while any page is open.
const editEvents = new EventTarget();

/**
 * Renders the review page.
 * @param {import("./main.js").PageContext} context
 */
export async function showReviewPage({ root, overview, state, saveState, signal }) {
  if (!overview.runNames.length) return setChildren(root, createNoRunCard("No run to review"));
  const { run, heading } = createRunSelector("#review", overview.runNames, state.run);
  const sidebar = new ReviewSidebar(run, navigateToPosition, navigateByOffset);
  const topBar = createElement(".bar.top", heading, sidebar.progressElement);
  // This tab's verdicts as {qid, text, version}, oldest first. They persist across a reload.
  const undoStack = JSON.parse(sessionStorage.getItem(`undo ${run}`) ?? "[]");
  const pendingActions = new Set(); // Holds {action, target} until the result is displayed.
  let reviewState; // The last response of /api/review.
  let targetPosition; // Differs from reviewState.position while another label is loading.
  let lastRequestId = 0;
  let isFormStale = true;

  setChildren(root, topBar, createSpinner("Reading the audit"));
  try {
    const position = state.position?.match(/^\d{1,9}$/)?.[0];
    reviewState = await getJson("/api/review", { run, position });
  } catch (error) {
    return setChildren(root, topBar, createErrorMessage(error));
  }
  if (signal.aborted) return;

  const confirmLabel = () => submitVerdict("correct");
  const rejectLabel = () => submitVerdict("irrelevant");
  const acceptProposal = () => submitVerdict("accept");
  const form = new ReviewForm({
    run,
    signal,
    textName: reviewState.text,
    onChange: handleEdit,
    onSubmit: confirmLabel,
  });
  const confirmCaption = createElement("span");
  const acceptButton = createActionButton("Accept proposal", acceptProposal, { key: "A" });
  const undoButton = createActionButton("Undo", undoVerdict, { key: "U" });
  const actionButtons = createElement(
    ".actions",
    createActionButton(confirmCaption, confirmLabel, { key: "C", style: "yes" }),
    createActionButton("Irrelevant", rejectLabel, { key: "X", style: "no" }),
    acceptButton,
    undoButton,
  );
  const retrainCard = createRetrainCard(run);
  const panel = createElement(".card.panel", form.edgeElement, actionButtons);
  const sideColumn = createElement("section.side", panel, sidebar.element, retrainCard.element);
  const columns = createElement(".columns.review", form.stageElement, sideColumn);
  setChildren(root, topBar, sidebar.warningsElement, columns);

  const shortcuts = {
    c: confirmLabel,
    x: rejectLabel,
    a: acceptProposal,
    u: undoVerdict,
    j: () => navigateByOffset(1),
    k: () => navigateByOffset(-1),
    " ": () => form.player.togglePlayback(),
  };
  const editShortcuts = { ...form.editor.shortcuts, t: () => form.textInput.select() };
  for (const [key, applyEdit] of Object.entries(editShortcuts)) {
    shortcuts[key] = (event) => {
      if (checkInputAllowed()) applyEdit(event);
    };
  }
  bindShortcuts(signal, shortcuts, NUDGE_KEYS);
  editEvents.addEventListener("discard", handleDiscard, { signal });
  renderReviewState(reviewState);

  function getEditKey(qid) {
    return `edit ${run} ${qid}`;
  }

  function navigateByOffset(offset) {
    navigateToPosition(targetPosition + offset);
  }

  function navigateToPosition(position) {
    if (position < 0 || position >= reviewState.size) return;
    targetPosition = position;
    clearTransientStatuses();
    loadReviewState({ position });
  }

  /** Loads the label for `query`, {position} or {after}. Only the latest request is rendered. */
  async function loadReviewState(query) {
    const requestId = ++lastRequestId;
    const response = await getJson("/api/review", { run, ...query }).catch((error) => error);
    await waitForPointerRelease();
    if (signal.aborted || requestId !== lastRequestId) return;
    if (!(response instanceof Error)) return renderReviewState(response);
    targetPosition = reviewState.position;
    setStatus("load", { state: "rejected", title: "Not loaded", text: response.message });
  }

  async function renderReviewState(response) {
    reviewState = response;
    targetPosition = response.position;
    saveState({ position: response.position });
    sidebar.renderReviewState(response);
    const item = response.nearby.find(({ position }) => position === response.position);
    if (!isFormStale && item.qid === form.item.qid && item.version === form.item.version) return;
    isFormStale = false;
    const videoOpened = form.showItem(item, unsavedEdits.get(getEditKey(item.qid)));
    updateControls();
    await videoOpened;
    prefetchNextLabel();
  }

  function prefetchNextLabel() {
    const nextItem = reviewState.nearby.find(
      ({ position, verdict }) => position > reviewState.position && !verdict,
    );
    if (nextItem && form.player.isPlayable)
      prefetchVideo({ video: nextItem.video, run }, (nextItem.window ?? nextItem.clip)?.[0] ?? 0);
  }

  /** Returns whether an undo, or a verdict on the displayed label, is pending. */
  function isSaving() {
    return pendingActions
      .values()
      .some(({ action, target }) => action === "undo" || target.qid === form.item.qid);
  }

  /**
   * Returns false, and displays why, while the label on screen is about to be replaced. Input at
   * that time may be meant for a label that the user has not seen.
   */
  function checkInputAllowed() {
    if (!isSaving() && targetPosition === reviewState.position) return true;
    const reason = isSaving() ? "the last action was being saved" : "the next label was loading";
    reportIgnoredInput(`a key or click while ${reason}.`);
    return false;
  }

  function getConfirmCaption() {
    if (form.getUnsavedEdit()) return "Save changes";
    const wasRemoved = form.item.action === "irrelevant" && form.item.verdict === "irrelevant";
    return wasRemoved ? "Restore" : "Correct";
  }

  function updateControls() {
    const { verdict, proposed: proposedWindow, proposed_answer: proposedAnswer } = form.item;
    setChildren(confirmCaption, getConfirmCaption());
    acceptButton.disabled = !(proposedWindow ?? proposedAnswer);
    acceptButton.title = acceptButton.disabled ? "The run proposes no change" : "";
    undoButton.disabled = !undoStack.length && !verdict && !pendingActions.size;
    form.setLocked(isSaving());
  }

  function handleEdit() {
    const edit = form.getUnsavedEdit();
    if (edit) unsavedEdits.set(getEditKey(form.item.qid), edit);
    else unsavedEdits.delete(getEditKey(form.item.qid));
    clearTransientStatuses();
    updateEditStatus(form.item);
    updateControls();
  }

  function handleDiscard({ detail: editKey }) {
    if (editKey !== getEditKey(form.item.qid)) return;
    form.showItem(form.item);
    updateControls();
  }

  /** Displays an "Unsaved changes" line for a label, or removes it if the label has no edit. */
  function updateEditStatus({ qid, position }) {
    const editKey = getEditKey(qid);
    if (!unsavedEdits.has(editKey)) return clearStatus(editKey);
    const discardButton = createActionButton("Discard", () => discardEdit(editKey));
    setStatus(editKey, {
      state: "unsaved",
      title: "Unsaved changes",
      text: `label ${formatNumber(position + 1)}, ${unsavedEdits.get(editKey).text}`,
      buttons: [createOpenButton(position), discardButton],
    });
  }

  function createOpenButton(position) {
    return createButton("Open", () => (location.hash = buildUrl("#review", { run, position })));
  }

  /** Saves `action`, which is "correct", "irrelevant" or "accept", for the displayed label. */
  async function submitVerdict(action) {
    if (!checkInputAllowed()) return;
    const { item } = form;
    if (action === "accept" && acceptButton.disabled)
      return reportIgnoredInput("the run proposes no change to this label.");
    let changes;
    try {
      changes = action === "irrelevant" ? {} : form.getChanges();
    } catch (error) {
      return reportInvalidInput(error.message);
    }
    // `version` is set once the verdict is saved. An undo that was queued behind it reads it then.
    const target = { qid: item.qid, text: item.text, version: null };
    const editKey = getEditKey(item.qid);
    if (document.activeElement.matches("input, textarea")) document.activeElement.blur();
    clearStatus(editKey);
    await runAction(action, target, {
      description: formatLabel({ ...item, ...changes }),
      async execute() {
        const request = { run, action, qid: item.qid, version: item.version, ...changes };
        const savedItem = await postJson("/api/verdict", request);
        unsavedEdits.delete(editKey);
        target.text = savedItem.text;
        target.version = savedItem.version;
        undoStack.push(target);
        // The form may hold edits that the server normalized or, for "irrelevant", ignored.
        isFormStale ||= form.item.qid === item.qid;
        const shouldAdvance = targetPosition === item.position && pendingActions.size === 1;
        const nextQuery = shouldAdvance ? { after: item.position } : null;
        return { title: `Saved as ${savedItem.verdict}`, text: formatLabel(savedItem), nextQuery };
      },
      getFailureStatus(error) {
        // After a conflict, the form shows the other verdict and the status line shows this edit.
        if (error.status === HTTP_CONFLICT) unsavedEdits.delete(editKey);
        updateEditStatus(item);
        return { buttons: [createOpenButton(item.position)] };
      },
    });
  }

  /** Reverts the verdict that is being saved, or else this label's, or else this tab's last. */
  function undoVerdict() {
    const pendingAction = [...pendingActions].at(-1);
    if (pendingAction?.action === "undo") return checkInputAllowed();
    const target = pendingAction?.target ?? (form.item.verdict ? form.item : undoStack.at(-1));
    if (!target) return reportIgnoredInput("there is no verdict to undo.");
    const removeFromUndoStack = () => {
      const index = undoStack.findLastIndex(({ qid }) => qid === target.qid);
      if (index >= 0) undoStack.splice(index, 1);
    };
    runAction("undo", target, {
      description: `undo of the verdict on ${target.text ?? `qid ${target.qid}`}`,
      async execute() {
        const { qid, version } = target;
        if (!version) return { state: "ignored", title: "Ignored", text: "nothing to undo." };
        const savedItem = await postJson("/api/verdict", { run, action: "undo", qid, version });
        removeFromUndoStack();
        const nextQuery = { position: savedItem.position };
        return { title: "Undone", text: formatLabel(savedItem), nextQuery };
      },
      getFailureStatus(error) {
        // After a 4xx status, another attempt would fail too.
        if (error.status < 500) removeFromUndoStack();
        return { state: "rejected" };
      },
    });
  }

  /** Queues an action, then loads the `nextQuery` that `execute` returns or the current label. */
  async function runAction(action, target, { execute, ...options }) {
    const pendingAction = { action, target };
    let nextQuery = null;
    pendingActions.add(pendingAction);
    updateControls();
    const error = await enqueueAction({
      key: `${action === "undo" ? "undo" : "verdict"} ${run} ${target.qid}`,
      async execute() {
        const result = await execute();
        nextQuery = result.nextQuery;
        return result;
      },
      ...options,
    });
    sessionStorage.setItem(`undo ${run}`, JSON.stringify(undoStack.slice(-MAX_UNDO_DEPTH)));
    if (!signal.aborted && (!error || error.status === HTTP_CONFLICT)) {
      await loadReviewState(nextQuery ?? { position: targetPosition });
      retrainCard.scheduleRefresh();
    }
    pendingActions.delete(pendingAction);
    updateControls();
  }
}

function discardEdit(editKey) {
  unsavedEdits.delete(editKey);
  clearStatus(editKey);
  editEvents.dispatchEvent(new CustomEvent("discard", { detail: editKey }));
}
