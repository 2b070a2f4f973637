// The open video on the search page, with its timeline and its buttons for saving and labeling.

import { buildUrl, postJson, sendPostRequest } from "./api.js";
import {
  createButton,
  createElement,
  createErrorMessage,
  createSpinner,
  createVideoPlaceholder,
  setChildren,
} from "./dom.js";
import { Player } from "./player.js";
import { createQuestionPanel } from "./question_panel.js";
import { formatWindow } from "./text.js";
import { Timeline } from "./timeline.js";
import { createLatestPromiseFilter } from "./timing.js";

const DOWNLOAD_URL_LIFETIME_MILLISECONDS = 60_000;

/** The caller displays `element` and, if there is a QA run, `questionPanel.element`. */
export class VideoViewer {
  element = createElement("section.card.stage");
  questionPanel = null;
  #heading = createElement(".bar");
  #message = createElement("div");
  #keepLatest = createLatestPromiseFilter();
  #timeline;
  #tracks = [];
  #duration;
  #window;
  #evidenceWindow = null;

  /**
   * @param {string[]} qaModelNames The runs that can answer questions.
   * @param {AbortSignal} signal Stops the player.
   */
  constructor(qaModelNames, signal) {
    this.player = new Player(signal);
    this.#timeline = new Timeline(this.player);
    if (qaModelNames.length)
      this.questionPanel = createQuestionPanel(qaModelNames, (window) =>
        this.#showEvidence(window),
      );
    this.closeVideo();
  }

  /** Stops playback and displays the placeholder. */
  closeVideo() {
    this.#keepLatest(Promise.resolve()); // Discards any pending response.
    this.questionPanel?.setVideo(null);
    this.player.clearWindow();
    this.player.seekToTime(0, { play: false });
    this.element.classList.add("idle");
    setChildren(this.element, createVideoPlaceholder("Search for a moment, or select a video."));
  }

  /**
   * Plays `window` of `video`, or all of it. With a `query`, it also draws the similarity and
   * highlight curves that `model` computes.
   * @param {{video: string, window?: number[], model?: string, query?: string}} selection
   */
  async openVideo({ video, window, model, query }) {
    const title = createElement(
      "h3",
      video,
      window && createElement("small", ` ${formatWindow(window)}`),
    );
    const saveButton = createButton("Save the clip", () =>
      this.#saveClip(video, window, saveButton),
    );
    const labelUrl = buildUrl("#label", { video, query, start: window?.[0], end: window?.[1] });
    const labelLink = createElement("a.button", { href: labelUrl }, "Label");
    setChildren(this.#heading, title, window && saveButton, labelLink);
    setChildren(this.#message);
    setChildren(this.#timeline.element);
    this.element.classList.remove("idle");
    if (!this.#heading.isConnected)
      setChildren(
        this.element,
        this.#heading,
        this.player.element,
        this.#timeline.element,
        this.#message,
      );
    this.questionPanel?.setVideo(video);
    this.element.scrollIntoView({ block: "nearest" });
    const { duration, errorMessage } = await this.#keepLatest(this.player.openVideo({ video }));
    if (errorMessage) setChildren(this.#heading, title);
    const name = window ? "moment" : "video";
    this.#tracks = [{ name, style: "model", windows: window ? [window] : [] }];
    this.#duration = duration ?? window?.[1];
    this.#window = window;
    this.#evidenceWindow = null;
    this.#renderTimeline();
    this.player.playWindow(window);
    if (query) this.#addQueryCurves({ model, video, query });
  }

  async #addQueryCurves(request) {
    try {
      const { duration, similarity, highlights } = await this.#keepLatest(
        postJson("/api/curves", request),
      );
      this.#duration = duration;
      if (similarity.length)
        this.#tracks.push({ name: "similarity", style: "model", curve: similarity });
      if (highlights.length)
        this.#tracks.push({ name: "highlights", style: "given", intensities: highlights });
      this.#renderTimeline();
    } catch (error) {
      setChildren(this.#message, createErrorMessage(error));
    }
  }

  #renderTimeline() {
    if (!this.#duration) return;
    const tracks = [...this.#tracks];
    if (this.#evidenceWindow)
      tracks.push({ name: "evidence", style: "truth", windows: [this.#evidenceWindow] });
    this.#timeline.renderTracks(this.#duration, tracks, this.#evidenceWindow ?? this.#window);
  }

  #showEvidence(window) {
    this.#evidenceWindow = window;
    this.#renderTimeline();
    this.player.playWindow(window);
  }

  async #saveClip(video, window, saveButton) {
    saveButton.disabled = true;
    setChildren(this.#message, createSpinner("Exporting the clip"));
    try {
      const response = await sendPostRequest("/media/clip", { video, window });
      const downloadUrl = URL.createObjectURL(await response.blob());
      const filename = `${video}_${window.map((time) => time.toFixed(1)).join("-")}.mp4`;
      createElement("a", { href: downloadUrl, download: filename }).click();
      setTimeout(() => URL.revokeObjectURL(downloadUrl), DOWNLOAD_URL_LIFETIME_MILLISECONDS);
      setChildren(this.#message);
    } catch (error) {
      setChildren(this.#message, createErrorMessage(error));
    }
    saveButton.disabled = false;
  }
}
