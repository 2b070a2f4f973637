// Displays the label under review: its video, and the fields in which it is corrected.

import {
  createElement,
  createField,
  createForm,
  createSelect,
  createTag,
  setChildren,
} from "./dom.js";
import { Player } from "./player.js";
import { formatWindow } from "./text.js";
import { Timeline } from "./timeline.js";
import { WindowEditor } from "./window_editor.js";

/** The `createTag` style of each verdict. */
export const VERDICT_STYLES = { correct: "good", corrected: "note", irrelevant: "bad" };

/** The form of one label. The caller displays `stageElement` and `edgeElement`. */
export class ReviewForm {
  /** The displayed item of /api/review. */
  item = null;
  #fields = createElement(".texts");
  #tags = createElement(".tags");
  #answerInput = null;
  #timeline;
  #options;

  /**
   * @param {object} options
   * @param {string} options.run
   * @param {"query" | "question"} options.textName The name of a label's text.
   * @param {AbortSignal} options.signal Stops the player.
   * @param {() => void} options.onChange Is called after each edit.
   * @param {() => void} options.onSubmit Is called when Enter is pressed in a field.
   */
  constructor(options) {
    const { signal, onChange, onSubmit } = options;
    this.#options = options;
    this.player = new Player(signal);
    this.#timeline = new Timeline(this.player, { loop: true });
    this.editor = new WindowEditor(this.#timeline, "reviewed");
    this.editor.onChange = onChange;
    this.textInput = createElement("textarea.query", { rows: 2, oninput: onChange });
    this.textInput.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) onSubmit();
    };
    // Enter submits a form with several inputs only if it has a submit button.
    const wrapInForm = (child) =>
      createForm("", onSubmit, child, createElement("button", { hidden: true }));
    this.edgeElement = wrapInForm(this.editor.element);
    this.stageElement = createElement(
      "section.card.stage",
      wrapInForm(this.#fields),
      this.#tags,
      this.player.element,
      this.#timeline.element,
    );
  }

  /** Displays and plays `item`, with the `unsavedEdit` from `getUnsavedEdit` if there is one. */
  async showItem(item, unsavedEdit = null) {
    this.item = item;
    this.#renderFields();
    this.#renderTags();
    this.editor.setInitialWindow(item.window, Infinity);
    this.edgeElement.hidden = !item.window;
    if (unsavedEdit) {
      this.textInput.value = unsavedEdit.text;
      if (this.#answerInput) this.#answerInput.value = unsavedEdit.answer;
      this.editor.setTexts(unsavedEdit.edgeTexts);
    }
    this.#renderTracks(null);
    const { duration } = await this.player.openVideo({ video: item.video, run: this.#options.run });
    this.editor.setDuration(duration ?? Infinity);
    this.#renderTracks(duration);
    this.player.playWindow(this.editor.window ?? item.clip, { loop: true });
  }

  /** Disables all fields while `isLocked` is true. */
  setLocked(isLocked) {
    for (const element of [this.#fields, this.edgeElement, this.editor.track.trackElement])
      element.inert = isLocked;
  }

  /** Returns those of {text, answer, window} that were edited. Throws if the window is invalid. */
  getChanges() {
    const changes = this.#getTextChanges();
    if (this.editor.isModified) changes.window = this.editor.getValidWindow();
    return changes;
  }

  /** Returns the raw content of all fields, or null if none was edited. */
  getUnsavedEdit() {
    if (!this.editor.isModified && !Object.keys(this.#getTextChanges()).length) return null;
    const edgeTexts = this.editor.getTexts();
    return { text: this.textInput.value, answer: this.#answerInput?.value, edgeTexts };
  }

  #getTextChanges() {
    const changes = {};
    if (this.textInput.value !== this.item.text) changes.text = this.textInput.value;
    const answer = this.#answerInput?.value ?? null;
    if (answer !== this.item.answer) changes.answer = answer;
    return changes;
  }

  /** Returns a drop-down list for multiple choice, an input for a free answer, or else null. */
  #createAnswerInput() {
    const { answer, options } = this.item;
    const { onChange } = this.#options;
    if (options.length) {
      return createSelect("Answer", [...new Set([...options, answer])], answer, () => {
        this.#answerInput.blur();
        onChange();
      });
    }
    return answer === null ? null : createElement("input", { value: answer, oninput: onChange });
  }

  #renderFields() {
    const { textName } = this.#options;
    const caption = [textName[0].toUpperCase() + textName.slice(1), createElement("kbd", "T")];
    this.textInput.value = this.item.text;
    this.#answerInput = this.#createAnswerInput();
    setChildren(
      this.#fields,
      createField(caption, this.textInput),
      this.#answerInput && createField("Answer", this.#answerInput),
    );
  }

  #renderTags() {
    const { verdict, suspicion, action, clip, video, qid } = this.item;
    const proposedAnswer = this.item.proposed_answer;
    setChildren(
      this.#tags,
      verdict && createTag(verdict, VERDICT_STYLES[verdict]),
      suspicion !== null && createTag(`suspicion ${Number(suspicion.toPrecision(3))}`),
      createTag(`training action: ${action}`),
      clip && createTag(`clip ${formatWindow(clip)}`, "note"),
      proposedAnswer && createTag(`proposed answer: ${proposedAnswer}`, "note"),
      createElement("small", `${video} · qid ${qid}`),
    );
  }

  /** Draws the timeline. While `duration` is unknown, it extends 25% beyond the last window. */
  #renderTracks(duration) {
    const { given: originalWindow, proposed: proposedWindow, clip } = this.item;
    if (!originalWindow) {
      const track = { name: clip ? "clip" : "video", style: "model", windows: clip ? [clip] : [] };
      if (duration && this.player.isPlayable) this.#timeline.renderTracks(duration, [track], clip);
      else setChildren(this.#timeline.element);
      return;
    }
    const times = [originalWindow, proposedWindow, this.editor.window].filter(Boolean).flat();
    const focusWindow = [Math.min(...times), Math.max(...times)];
    const tracks = [{ name: "original", style: "given", windows: [originalWindow] }];
    if (proposedWindow)
      tracks.push({ name: "proposed", style: "model", windows: [proposedWindow] });
    tracks.push(this.editor.track);
    this.#timeline.renderTracks(duration ?? 1.25 * focusWindow[1], tracks, focusWindow);
  }
}
