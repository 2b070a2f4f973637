// The video player. All times are seconds on the video's presentation timeline, as in labels.
//
// The server transcodes a file that the browser cannot play into overlapping segments. Segment n
// starts at n * segmentStride seconds and lasts 2 * segmentStride. The video element's own time is
// relative to the start of the segment that it has loaded.

import { buildUrl, getJson, sendRequest } from "./api.js";
import { createButton, createElement, createSpinner, setChildren } from "./dom.js";
import { formatTime } from "./text.js";
import { createLatestPromiseFilter } from "./timing.js";

/**
 * Identifies a video. With `run`, the directory of that run's dataset is searched first.
 * @typedef {{video: string, run?: string}} VideoSource
 */

/**
 * @typedef {object} VideoMetadata
 * @property {?number} [duration] In seconds. It may be known even if the video is not playable.
 * @property {string} [errorMessage] Why the video is not playable.
 * @property {boolean} [playsDirectly] Whether the browser plays the file without transcoding.
 * @property {number} [segmentStride] The seconds between the starts of consecutive segments.
 * @property {string} [damageDescription] Describes a file that is corrupt or truncated.
 * @property {string} [pathId] The video's path within the directory, for a source without `run`.
 */

// The file is transcoded if the browser's duration differs from the server's by this much.
const DURATION_TOLERANCE_SECONDS = 0.25;
const END_TOLERANCE_SECONDS = 0.05;
const POLL_INTERVAL_MILLISECONDS = 40; // How often the end of the window is checked.

let isMuted = true; // Browsers block autoplay with audio. All players use the same setting.

/** Resolves to the VideoMetadata of `source`. It reports a failed request in `errorMessage`. */
async function fetchVideoMetadata(source) {
  const response = await getJson("/api/video", source).catch((error) => ({ fault: error.message }));
  return {
    duration: response.duration,
    errorMessage: response.fault,
    playsDirectly: response.direct,
    segmentStride: response.stride,
    damageDescription: response.damage,
    pathId: response.path_id,
  };
}

function buildSegmentUrl(source, segmentIndex) {
  return buildUrl("/media/piece", { ...source, number: segmentIndex });
}

/**
 * Makes the server open a video and, if necessary, transcode the segment at `time` in advance.
 * Errors are ignored, since they are reported when the video is opened.
 * @param {VideoSource} source
 * @param {number} time In seconds.
 */
export async function prefetchVideo(source, time) {
  const { errorMessage, playsDirectly, segmentStride } = await fetchVideoMetadata(source);
  if (errorMessage || playsDirectly) return;
  const url = buildSegmentUrl(source, Math.floor(time / segmentStride));
  await sendRequest(url, { method: "HEAD" }).catch(() => {});
}

/** Plays a video or a window of it. The caller displays `element`. */
export class Player {
  /** @type {?VideoMetadata} That of the open video. */
  metadata = null;
  /** Receives the current time in seconds on every poll, or null if no video is playable. */
  onTimeUpdate = (_time) => {};
  #videoElement;
  #overlay = createElement(".overlay");
  #timeDisplay = createElement("span.time-display");
  #damageNote = createElement("small.damage");
  #playButton;
  #muteButton;
  #source;
  #window = null;
  #loopsWindow = false;
  #mediaUrl = "";
  #segmentStart = 0;
  #seekTarget = 0; // The time to seek to once the media has loaded.
  #isPlaying = false;
  #keepLatest = createLatestPromiseFilter();

  /** @param {AbortSignal} signal Stops the player. The constructor throws if it has aborted. */
  constructor(signal) {
    signal.throwIfAborted();
    this.#videoElement = createElement("video", {
      playsInline: true,
      onclick: () => this.togglePlayback(),
      onloadedmetadata: () => this.#handleMediaLoaded(),
      onloadeddata: () => setChildren(this.#overlay),
      onerror: () => this.#handleMediaError(),
      onended: () => this.#handleMediaEnded(),
      // The browser throttles the timer below in a hidden tab, but not this event.
      ontimeupdate: () => this.#pollTime(),
    });
    this.#playButton = createButton("Play", () => this.togglePlayback(), { title: "Space" });
    this.#muteButton = createButton("", () => this.#setMuted(!isMuted));
    this.#setMuted(isMuted);
    const screen = createElement(".screen", this.#videoElement, this.#overlay);
    const controls = createElement(
      ".controls",
      this.#playButton,
      this.#timeDisplay,
      this.#muteButton,
      createButton("Full screen", () => screen.requestFullscreen()),
    );
    this.element = createElement(".player", screen, controls, this.#damageNote);
    const timer = setInterval(() => this.#pollTime(), POLL_INTERVAL_MILLISECONDS);
    signal.addEventListener("abort", () => {
      clearInterval(timer);
      this.#unloadVideo();
    });
  }

  /** The time of the playhead in seconds. */
  get currentTime() {
    if (!this.#videoElement.readyState) return this.#seekTarget;
    return this.#segmentStart + this.#videoElement.currentTime;
  }

  /** Whether a video is open and has no error. */
  get isPlayable() {
    return this.metadata !== null && !this.metadata.errorMessage;
  }

  /**
   * Opens a video without playing it.
   * @param {VideoSource} source
   * @returns {Promise<VideoMetadata>} It never settles if another video is opened meanwhile.
   */
  async openVideo(source) {
    if (this.isPlayable && buildUrl("", source) === buildUrl("", this.#source))
      return this.#keepLatest(Promise.resolve(this.metadata));
    this.#unloadVideo();
    this.#source = source;
    this.element.classList.remove("unavailable");
    setChildren(this.#overlay, createSpinner("Opening the video"));
    this.metadata = await this.#keepLatest(fetchVideoMetadata(source));
    const { damageDescription, errorMessage } = this.metadata;
    setChildren(this.#damageNote, damageDescription && `This file is ${damageDescription}.`);
    if (errorMessage) this.#showError(errorMessage);
    return this.metadata;
  }

  /** Plays `window`, which is [start, end], once or in a `loop`. Null plays the whole video. */
  playWindow(window = null, { loop = false } = {}) {
    this.#window = window;
    this.#loopsWindow = loop;
    this.#loadTime(window?.[0] ?? 0, true);
  }

  /**
   * Moves the playhead to `time`, and clears the window if `time` is outside it. `play` defaults to
   * whether the video is playing.
   */
  seekToTime(time, { play = this.#isPlaying } = {}) {
    if (this.#window && !(this.#window[0] <= time && time < this.#window[1])) this.clearWindow();
    this.#loadTime(time, play);
  }

  /** Lets playback continue past the end of the current window. */
  clearWindow() {
    this.#window = null;
  }

  /** Pauses or resumes. At the end of the window or the video, it restarts from the start. */
  togglePlayback() {
    if (!this.isPlayable) return;
    const { duration } = this.metadata;
    const [start, end] = this.#window ?? [0, duration];
    const isAtEnd = this.currentTime >= Math.min(end, duration) - END_TOLERANCE_SECONDS;
    if (!this.#isPlaying && isAtEnd) this.#loadTime(start, true);
    else this.#setPlaying(!this.#isPlaying);
  }

  /** Seeks to `requestedTime`, after loading the file or the segment that contains it. */
  #loadTime(requestedTime, isPlaying) {
    if (!this.isPlayable) return;
    const { playsDirectly, segmentStride, duration } = this.metadata;
    const time = Math.max(Math.min(requestedTime, duration - 0.01), 0);
    this.#seekTarget = time;
    let url = buildUrl("/media/file", this.#source);
    if (!playsDirectly) {
      this.#segmentStart = this.#selectSegmentStart(time);
      url = buildSegmentUrl(this.#source, this.#segmentStart / segmentStride);
    }
    if (url !== this.#mediaUrl) {
      const message = playsDirectly ? "Loading" : "Transcoding for the browser";
      setChildren(this.#overlay, createSpinner(message));
      this.#mediaUrl = url;
      this.#videoElement.src = url;
    } else if (this.#videoElement.readyState) {
      this.#videoElement.currentTime = time - this.#segmentStart;
    }
    this.#setPlaying(isPlaying);
  }

  /** Returns the start of the segment to play from `time`: the loaded one if it is long enough. */
  #selectSegmentStart(time) {
    const { segmentStride, duration } = this.metadata;
    const requiredEnd = Math.min(this.#window?.[1] ?? time + 1, time + segmentStride, duration);
    if (this.#mediaUrl && this.#segmentStart <= time && requiredEnd <= this.#segmentEnd)
      return this.#segmentStart;
    const lastIndex = Math.max(Math.ceil(duration / segmentStride) - 2, 0);
    return Math.min(Math.floor(time / segmentStride), lastIndex) * segmentStride;
  }

  get #segmentEnd() {
    return this.#segmentStart + 2 * this.metadata.segmentStride;
  }

  #setPlaying(isPlaying) {
    this.#isPlaying = isPlaying;
    this.#playButton.textContent = isPlaying ? "Pause" : "Play";
    if (!isPlaying) {
      this.#videoElement.pause();
    } else if (this.#videoElement.readyState) {
      this.#videoElement.play().catch((error) => {
        if (error.name === "NotAllowedError") this.#setPlaying(false); // Autoplay is blocked.
      });
    }
  }

  #handleMediaLoaded() {
    const { playsDirectly, segmentStride, duration } = this.metadata;
    const durationsAgree =
      Math.abs(this.#videoElement.duration - duration) < DURATION_TOLERANCE_SECONDS;
    if (playsDirectly && !durationsAgree) return this.#switchToTranscoding();
    this.#videoElement.currentTime = this.#seekTarget - this.#segmentStart;
    this.#setPlaying(this.#isPlaying);
    if (!playsDirectly && this.#segmentEnd < Math.min(this.#window?.[1] ?? duration, duration))
      prefetchVideo(this.#source, Math.min(this.#segmentEnd, duration - segmentStride - 0.01));
  }

  /** Updates the displayed time, and stops or loops at the end of the window. */
  #pollTime() {
    const timeText = this.isPlayable
      ? `${formatTime(this.currentTime)} / ${formatTime(this.metadata.duration)}`
      : "";
    if (timeText !== this.#timeDisplay.textContent) this.#timeDisplay.textContent = timeText;
    this.onTimeUpdate(this.isPlayable ? this.currentTime : null);
    if (!this.#isPlaying || !this.#videoElement.readyState || this.#videoElement.seeking) return;
    if (this.#window && this.currentTime >= this.#window[1]) this.#finishWindow();
  }

  /** Continues with the next segment, unless the window or the video has ended. */
  #handleMediaEnded() {
    if (!this.isPlayable || !this.#videoElement.ended) return;
    const { playsDirectly, duration } = this.metadata;
    const end = Math.min(this.#window?.[1] ?? Infinity, duration - END_TOLERANCE_SECONDS);
    if (!playsDirectly && this.#segmentEnd < end) this.#loadTime(this.#segmentEnd, this.#isPlaying);
    else if (this.#isPlaying) this.#finishWindow();
  }

  #finishWindow() {
    if (this.#window && this.#loopsWindow) this.#loadTime(this.#window[0], true);
    else this.#setPlaying(false);
  }

  async #handleMediaError() {
    if (!this.isPlayable) return;
    if (this.metadata.playsDirectly) return this.#switchToTranscoding();
    // The video element does not expose the server's error message, so the request is repeated.
    const url = this.#mediaUrl;
    const errorMessage = await sendRequest(url).then(
      () => "This browser cannot play H.264 video.",
      (error) => error.message,
    );
    if (url !== this.#mediaUrl) return;
    this.metadata.errorMessage = errorMessage;
    this.#showError(errorMessage);
  }

  #switchToTranscoding() {
    const time = this.#videoElement.currentTime || this.#seekTarget;
    this.metadata.playsDirectly = false;
    this.#mediaUrl = "";
    this.#loadTime(time, this.#isPlaying);
  }

  #showError(message) {
    this.element.classList.add("unavailable");
    const title = createElement("h3", "Video unavailable");
    setChildren(this.#overlay, createElement("div", title, createElement("p", message)));
  }

  #setMuted(shouldMute) {
    isMuted = shouldMute;
    this.#videoElement.muted = shouldMute;
    this.#muteButton.textContent = shouldMute ? "Unmute" : "Mute";
  }

  #unloadVideo() {
    this.metadata = null;
    this.#mediaUrl = "";
    this.#segmentStart = 0;
    this.#setPlaying(false);
    this.#videoElement.removeAttribute("src");
    this.#videoElement.load();
  }
}
