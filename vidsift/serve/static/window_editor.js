// Edits a time window. Its edges can be dragged, nudged, typed or set to the playhead.
//
// Two text inputs hold the value. Typed text is never adjusted: it is either valid or rejected.

import { createButton, createElement, createField, setChildren } from "./dom.js";
import { formatWindow, parseSeconds } from "./text.js";

// An `edge` is an index into a window, which is [start, end] in seconds.
const START = 0;
const END = 1;
const EDGE_NAMES = ["Start", "End"];

const MIN_WINDOW_SECONDS = 0.1;
const NUDGE_SECONDS = 0.1;
const SHIFT_NUDGE_SECONDS = 1;
const END_PREROLL_SECONDS = 1; // After the end has moved, playback starts this long before it.
const DURATION_TOLERANCE_SECONDS = 0.05; // The player displays the duration rounded to 0.1 s.
const DRAG_THRESHOLD_PIXELS = 2;

/** The shortcuts that nudge an edge. They repeat while they are held down. */
export const NUDGE_KEYS = "qwer";

/**
 * The controls of one window. The caller displays `element`, passes `track` to `Timeline.renderTracks`,
 * and binds `shortcuts`.
 */
export class WindowEditor {
  /** The last valid [start, end] of the inputs, or null while the editor is hidden. */
  window = null;
  /** Is called after each edit by the user. */
  onChange = () => {};
  #timeline;
  #player;
  #handles;
  #marker;
  #inputs;
  #duration = Infinity;
  #initialWindow = null;
  #feedback = createElement("small.feedback");

  /**
   * @param {import("./timeline.js").Timeline} timeline
   * @param {string} trackName The caption of the editable track.
   */
  constructor(timeline, trackName) {
    this.#timeline = timeline;
    this.#player = timeline.player;
    this.#handles = [START, END].map((edge) => this.#createHandle(edge));
    this.#inputs = [START, END].map((edge) => this.#createInput(edge));
    this.#marker = createElement("i", this.#handles);
    const trackElement = createElement(".track.truth.editable", this.#marker);
    trackElement.onpointerdown = (event) => this.#startDrag(event);
    this.track = {
      name: trackName,
      style: "truth",
      trackElement,
      onRender: () => this.#renderMarker(),
    };
    this.shortcuts = {
      q: (event) => this.#nudgeEdge(START, -1, event),
      w: (event) => this.#nudgeEdge(START, 1, event),
      e: (event) => this.#nudgeEdge(END, -1, event),
      r: (event) => this.#nudgeEdge(END, 1, event),
      i: () => this.#moveEdgeToPlayhead(START),
      o: () => this.#moveEdgeToPlayhead(END),
    };
    this.element = createElement(
      ".edges",
      this.#createEdgeControls(START, ["q", "w", "i"]),
      this.#createEdgeControls(END, ["e", "r", "o"]),
      this.#feedback,
    );
  }

  /** Starts editing `window` in a video of `duration` seconds. Null hides the editor. */
  setInitialWindow(window, duration) {
    this.#initialWindow = window;
    this.window = window;
    this.#duration = duration;
    this.setTexts(window ?? ["", ""]);
  }

  /** Sets the video's `duration` in seconds, and validates the inputs against it. */
  setDuration(duration) {
    this.#duration = duration;
    this.#readInputs();
  }

  /** Returns the raw texts of the start and end inputs. */
  getTexts() {
    return this.#inputs.map((input) => input.value);
  }

  /** Sets the start and end inputs to the two `texts`. */
  setTexts(texts) {
    for (const edge of [START, END]) this.#inputs[edge].value = texts[edge];
    this.#readInputs();
  }

  /** Whether the inputs differ from the window that was passed to `setInitialWindow`. */
  get isModified() {
    return Boolean(this.#initialWindow?.some((time, edge) => this.#parseEdge(edge) !== time));
  }

  /** Returns [start, end] from the inputs, or throws an Error that says why they are invalid. */
  getValidWindow() {
    const [start, end] = this.getTexts().map((text, edge) => parseSeconds(text, EDGE_NAMES[edge]));
    const videoEnd = `the end of the video (${this.#duration.toFixed(1)} s)`;
    if (start >= this.#duration) throw new Error(`Start (${start} s) must be before ${videoEnd}.`);
    if (end <= start) throw new Error(`End (${end} s) must be after Start (${start} s).`);
    // Published labels often end slightly after their video. The server clips such an end.
    const isInitialEnd = Math.abs(end - this.#initialWindow[END]) < 0.01;
    if (end > this.#duration + DURATION_TOLERANCE_SECONDS && !isInitialEnd)
      throw new Error(`End (${end} s) must not be after ${videoEnd}.`);
    return [start, end];
  }

  #createHandle(edge) {
    const name = EDGE_NAMES[edge];
    return createElement(`b.handle.${name.toLowerCase()}`, {
      role: "slider",
      ariaLabel: name,
      tabIndex: 0,
      onkeydown: (event) => {
        const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
        if (direction) this.#nudgeEdge(edge, direction, event);
      },
    });
  }

  #createInput(edge) {
    return createElement("input", {
      autocomplete: "off",
      oninput: () => {
        this.#readInputs();
        this.onChange();
      },
      onchange: () => this.#previewEdge(edge),
    });
  }

  #createEdgeControls(edge, [earlierKey, laterKey, playheadKey]) {
    const createShortcutButton = (caption, key, title) =>
      createButton(caption, this.shortcuts[key], { key: key.toUpperCase(), title });
    return createElement(
      ".edge",
      createField(`${EDGE_NAMES[edge]} (s)`, this.#inputs[edge]),
      createShortcutButton("−", earlierKey, "Move 0.1 s earlier, or 1 s with Shift"),
      createShortcutButton("+", laterKey, "Move 0.1 s later, or 1 s with Shift"),
      createShortcutButton("Playhead", playheadKey, "Set to the current playback time"),
    );
  }

  /** Returns the seconds in the input of `edge`, or null if it does not hold a time. */
  #parseEdge(edge) {
    try {
      return parseSeconds(this.#inputs[edge].value, EDGE_NAMES[edge]);
    } catch {
      return null;
    }
  }

  /** Updates `window` from the inputs, or displays why they are invalid. */
  #readInputs() {
    try {
      if (this.window) this.window = this.getValidWindow();
      setChildren(this.#feedback, this.window && formatWindow(this.window));
    } catch (error) {
      setChildren(this.#feedback, createElement("span.invalid", error.message));
    }
    this.#renderMarker();
  }

  #renderMarker() {
    this.element.hidden = !this.window;
    this.#marker.hidden = !this.window;
    if (!this.window) return;
    this.#timeline.positionMarker(this.#marker, this.window);
    for (const edge of [START, END]) {
      this.#handles[edge].ariaValueNow = this.window[edge];
      this.#handles[edge].ariaValueMax = this.#timeline.duration;
    }
  }

  #nudgeEdge(edge, direction, event) {
    if (!this.window) return;
    const time = this.#parseEdge(edge) ?? this.window[edge];
    const stepSeconds = event.shiftKey ? SHIFT_NUDGE_SECONDS : NUDGE_SECONDS;
    this.#moveEdge(edge, time + direction * stepSeconds);
    this.#previewEdge(edge);
  }

  #moveEdgeToPlayhead(edge) {
    if (!this.window || !this.#player.isPlayable) return;
    this.#moveEdge(edge, this.#player.currentTime, { canMoveOtherEdge: true });
    this.#timeline.setFocusWindow(this.window);
    // After the start is set, playback continues past the old end, so that the end can be set next.
    if (edge === START) this.#player.clearWindow();
    else this.#previewEdge(START);
  }

  /**
   * Moves `edge` to `time`, but no closer than `MIN_WINDOW_SECONDS` to the other edge. With
   * `canMoveOtherEdge`, the other edge moves instead, to keep the window's length.
   */
  #moveEdge(edge, time, { canMoveOtherEdge = false } = {}) {
    let start = this.#parseEdge(START) ?? this.window[START];
    let end = this.#parseEdge(END) ?? this.window[END];
    const length = this.window[END] - this.window[START];
    const isTooShort = () => start + MIN_WINDOW_SECONDS > end + 1e-9;
    if (edge === START) {
      start = clampValue(time, 0, (canMoveOtherEdge ? this.#duration : end) - MIN_WINDOW_SECONDS);
      if (isTooShort()) end = Math.min(start + length, this.#duration);
    } else {
      end = clampValue(time, (canMoveOtherEdge ? 0 : start) + MIN_WINDOW_SECONDS, this.#duration);
      if (isTooShort()) start = Math.max(end - length, 0);
    }
    this.#applyWindow([start, end]);
  }

  /** Writes `window`, rounded to 0.01 s, to the inputs as an edit by the user. */
  #applyWindow(window) {
    this.setTexts(window.map((time) => Math.round(time * 100) / 100));
    this.onChange();
  }

  /** Loops the window, from shortly before its end if `edge` is END, and else from its start. */
  #previewEdge(edge) {
    if (!this.window) return;
    this.#timeline.setFocusWindow(this.window);
    this.#player.playWindow(this.window, { loop: true });
    const [start, end] = this.window;
    if (edge === END) this.#player.seekToTime(Math.max(end - END_PREROLL_SECONDS, start));
  }

  /**
   * Handles a press on the track. Dragging a handle moves its edge, dragging the marker moves the
   * window, and dragging elsewhere draws a new window. A click outside the marker seeks.
   */
  #startDrag(downEvent) {
    if (!this.window || downEvent.button) return;
    const { trackElement } = this.track;
    const [start, end] = this.window;
    const pressTime = this.#timeline.getPointerTime(downEvent, trackElement);
    const draggedEdge = this.#handles.indexOf(downEvent.target); // -1 unless it is a handle.
    let hasMoved = false;
    trackElement.setPointerCapture(downEvent.pointerId);
    trackElement.onpointermove = (event) => {
      hasMoved ||= Math.abs(event.clientX - downEvent.clientX) > DRAG_THRESHOLD_PIXELS;
      if (!hasMoved) return;
      const pointerTime = this.#timeline.getPointerTime(event, trackElement);
      if (draggedEdge >= 0) {
        this.#moveEdge(draggedEdge, [start, end][draggedEdge] + pointerTime - pressTime);
      } else if (downEvent.target === this.#marker) {
        const shift = clampValue(pointerTime - pressTime, -start, this.#duration - end);
        this.#applyWindow([start + shift, end + shift]);
      } else if (Math.abs(pointerTime - pressTime) >= MIN_WINDOW_SECONDS) {
        const newEnd = Math.min(Math.max(pressTime, pointerTime), this.#duration);
        this.#applyWindow([Math.min(pressTime, pointerTime), newEnd]);
      }
      this.#player.seekToTime(this.window[draggedEdge === END ? END : START], { play: false });
    };
    trackElement.onlostpointercapture = () => {
      trackElement.onpointermove = null;
      if (hasMoved) this.#previewEdge(draggedEdge);
      else if (downEvent.target !== trackElement) this.#previewEdge(START);
      else this.#player.seekToTime(pressTime);
    };
  }
}

function clampValue(value, min, max) {
  return Math.max(Math.min(value, max), min);
}
