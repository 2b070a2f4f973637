// The timeline below a player. A click on a window plays it, and a click elsewhere seeks.

import { createButton, createElement, setChildren } from "./dom.js";
import { formatCssPercent, formatTime, formatWindow } from "./text.js";

/**
 * One row of the timeline. `intensities` and `curve` have one value per interval of the video.
 * @typedef {object} Track
 * @property {string} name The caption.
 * @property {"model" | "truth" | "given"} style The CSS class that sets the color.
 * @property {number[][]} [windows] Each is [start, end] in seconds.
 * @property {number[]} [intensities] The opacities of a heatmap, from 0 to 1.
 * @property {number[]} [curve] The values of an area chart.
 * @property {HTMLElement} [trackElement] An element that the caller draws, instead of those three.
 * @property {() => void} [onRender] Is called after the visible range has been set.
 */

const MAX_UNZOOMED_SECONDS = 120; // For a longer video, the timeline zooms in on the focus window.
const MIN_ZOOM_MARGIN_SECONDS = 15;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Tracks on a common time axis, with a playhead. The caller displays `element`. */
export class Timeline {
  element = createElement(".timeline");
  /** The video's duration in seconds. */
  duration = 1;
  #playhead = createElement("i.playhead");
  #visibleStart = 0;
  #visibleEnd = 1;
  #tracks = [];
  #focusWindow = null;
  #loop;
  #isZoomedOut;

  /**
   * @param {import("./player.js").Player} player
   * @param {{loop?: boolean, isZoomedOut?: boolean}} [options] Whether a clicked window plays in a
   *   loop, and whether a long video is initially shown in full.
   */
  constructor(player, { loop = false, isZoomedOut = false } = {}) {
    this.player = player;
    this.#loop = loop;
    this.#isZoomedOut = isZoomedOut;
    player.onTimeUpdate = (time) => {
      this.#playhead.hidden = time === null || time < this.#visibleStart || time > this.#visibleEnd;
      this.#playhead.style.left = formatCssPercent(this.#getVisibleFraction(time));
    };
  }

  /**
   * Replaces the tracks.
   * @param {number} duration The video's duration in seconds.
   * @param {Track[]} tracks
   * @param {?number[]} [focusWindow] The [start, end] to zoom in on if the video is long.
   */
  renderTracks(duration, tracks, focusWindow = null) {
    this.duration = duration;
    this.#tracks = tracks;
    this.#focusWindow = focusWindow;
    this.#renderTimeline();
  }

  /** Makes `window` the one to zoom in on, and redraws if it exceeds the visible range. */
  setFocusWindow(window) {
    this.#focusWindow = window;
    const [start, end] = window;
    if (start < this.#visibleStart || end > this.#visibleEnd + 0.01) this.#renderTimeline();
  }

  /** Returns the time in seconds at the pointer of `event`, within `trackElement`. */
  getPointerTime(event, trackElement) {
    const { left, width } = trackElement.getBoundingClientRect();
    const fraction = Math.min(Math.max((event.clientX - left) / width, 0), 1);
    return this.#visibleStart + fraction * (this.#visibleEnd - this.#visibleStart);
  }

  /** Makes the element `marker` cover the seconds from `start` to `end` of its track. */
  positionMarker(marker, [start, end]) {
    marker.style.left = formatCssPercent(this.#getVisibleFraction(start));
    marker.style.right = formatCssPercent(1 - this.#getVisibleFraction(end));
    marker.hidden = end < this.#visibleStart || start > this.#visibleEnd;
  }

  /** Maps `time` linearly, from 0 at the start of the visible range to 1 at its end. */
  #getVisibleFraction(time) {
    return (time - this.#visibleStart) / (this.#visibleEnd - this.#visibleStart);
  }

  #toggleZoom() {
    this.#isZoomedOut = !this.#isZoomedOut;
    this.#renderTimeline();
  }

  #renderTimeline() {
    const canZoom = Boolean(this.#focusWindow) && this.duration > MAX_UNZOOMED_SECONDS;
    this.#visibleStart = 0;
    this.#visibleEnd = this.duration;
    if (canZoom && !this.#isZoomedOut) {
      const [start, end] = this.#focusWindow;
      const margin = Math.max(end - start, MIN_ZOOM_MARGIN_SECONDS);
      this.#visibleStart = Math.max(start - margin, 0);
      this.#visibleEnd = Math.min(end + margin, this.duration);
    }
    const rows = this.#tracks.map((track) => [
      createElement(`small.${track.style}`, track.name),
      track.trackElement ?? this.#createTrackElement(track),
    ]);
    const zoomCaption = this.#isZoomedOut ? "Zoom in" : "Whole video";
    const axis = createElement(
      ".axis",
      createElement("span", formatTime(this.#visibleStart)),
      canZoom && createButton(zoomCaption, () => this.#toggleZoom(), { style: "plain" }),
      createElement("span", formatTime(this.#visibleEnd)),
    );
    setChildren(this.element, rows, createElement(".playhead-area", this.#playhead), axis);
    for (const track of this.#tracks) track.onRender?.();
  }

  #createTrackElement({ style, windows = [], intensities = [], curve = [] }) {
    let chart = null;
    if (curve.length) chart = createAreaChart(curve);
    else if (intensities.length) chart = createHeatmap(intensities);
    if (chart) {
      // The chart covers the whole video, and the track clips it to the visible range.
      const left = this.#getVisibleFraction(0);
      const right = this.#getVisibleFraction(this.duration);
      chart.style.left = `${100 * left}%`;
      chart.style.width = `${100 * (right - left)}%`;
    }
    const markers = windows.map((window) => this.#createMarker(window));
    const trackElement = createElement(
      `.track.${style}.${curve.length ? "tall" : ""}`,
      chart,
      markers,
    );
    trackElement.onclick = (event) =>
      this.player.seekToTime(this.getPointerTime(event, trackElement));
    return trackElement;
  }

  #createMarker(window) {
    const marker = createElement("i", { title: formatWindow(window) });
    marker.onclick = (event) => {
      event.stopPropagation();
      this.player.playWindow(window, { loop: this.#loop });
    };
    this.positionMarker(marker, window);
    return marker;
  }
}

/** Returns a row of equally wide cells with `opacities`, from 0 to 1. */
export function createHeatmap(opacities) {
  const cells = opacities.map((opacity) => createElement("b", { style: { opacity } }));
  return createElement(".heatmap", cells);
}

/** Returns an SVG area chart of `values`, scaled from their minimum to their maximum. */
function createAreaChart(values) {
  const minimum = Math.min(...values);
  const range = Math.max(...values) - minimum || 1;
  // The y axis points down. The curve spans y = 95 to 5, and the polygon closes below the chart.
  const ys = values.map((value) => 95 - (90 * (value - minimum)) / range);
  const curvePoints = ys.map((y, x) => `${x + 0.5},${y}`).join(" ");
  const width = values.length;
  const polygon = document.createElementNS(SVG_NAMESPACE, "polygon");
  polygon.setAttribute(
    "points",
    `0,110 0,${ys[0]} ${curvePoints} ${width},${ys.at(-1)} ${width},110`,
  );
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", `0 0 ${width} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(polygon);
  return svg;
}
