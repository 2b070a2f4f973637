// Creates DOM elements and the controls that all pages use. A string always becomes a text node,
// so no text is ever parsed as HTML.

import { formatCssPercent } from "./text.js";
import { debounceCallback } from "./timing.js";

// Thumbnails load in two sequential queues, which leaves the browser's other connections to the
// server free for the video.
const thumbnailQueues = [Promise.resolve(), Promise.resolve()];

/**
 * Creates an element, as in `createElement("p.warning", { title: "Note" }, "text", child)`.
 * @param {string} selector A tag name, which defaults to `div`, and any classes.
 * @param {...*} children As for `setChildren`. A plain object before them sets the element's
 *   properties, and its `style` sets CSS properties.
 * @returns {HTMLElement}
 */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName || "div");
  element.classList.add(...classNames.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  return setChildren(element, children);
}

/**
 * Replaces the children of `element`, and returns it.
 * @param {Element} element
 * @param {...*} children Nodes, strings, numbers or nested arrays of them. Falsy values other than
 *   0 are skipped, so `condition && child` adds `child` conditionally.
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Returns a small badge with `text`. `style` is "good", "bad", "note" or empty. */
export function createTag(text, style = "") {
  return createElement(`span.tag.${style}`, text);
}

/** Returns a spinner followed by `text`. */
export function createSpinner(text) {
  return createElement("p.busy", { role: "status" }, text);
}

/** Returns an alert that displays `error`, which is an Error or a string. */
export function createErrorMessage(error) {
  return createElement("p.warning", { role: "alert" }, error.message ?? error);
}

/** Returns the card of a page that lacks its input, with the `command` that would provide it. */
export function createEmptyState(title, command) {
  const hint = createElement("p", "Start the server with ", createElement("code", command));
  return createElement(".card.empty", createElement("h2", title), hint);
}

/** Returns the content of the video area while no video is open, with `hint` below its title. */
export function createVideoPlaceholder(hint) {
  return createElement(".empty", createElement("h2", "No video is open"), createElement("p", hint));
}

/** Returns a label element that shows `caption` above `input`. */
export function createField(caption, input) {
  return createElement("label.field", createElement("small", caption), input);
}

/** Returns a progress bar that is filled to `fraction`, from 0 to 1. */
export function createProgressBar(fraction) {
  const bar = createElement("i", { style: { width: formatCssPercent(fraction) } });
  return createElement(".meter", bar);
}

/**
 * Returns a button that does not submit its form.
 * @param {string | Node} caption
 * @param {(event: MouseEvent) => void} onClick
 * @param {{key?: string, style?: string, title?: string}} [options] The shortcut to display, a CSS
 *   class and a tooltip.
 */
export function createButton(caption, onClick, { key, style = "", title = "" } = {}) {
  const properties = { type: "button", onclick: onClick, title };
  return createElement(`button.${style}`, properties, caption, key && createElement("kbd", key));
}

/** Returns a tab button with `caption`, which is highlighted if `isSelected`. */
export function createTab(caption, isSelected, onClick) {
  const tab = createButton(caption, onClick, { style: "tab" });
  tab.ariaPressed = String(isSelected);
  return tab;
}

/** Returns an input with `properties` that calls `onChange` when typing pauses. Escape clears it. */
export function createFilterInput(onChange, properties) {
  const input = createElement("input", { oninput: debounceCallback(onChange), ...properties });
  input.onkeydown = (event) => {
    if (event.key !== "Escape" || !input.value) return;
    input.value = "";
    onChange();
  };
  return input;
}

/**
 * Returns a drop-down list.
 * @param {string} name The accessible name.
 * @param {string[]} values
 * @param {string} selectedValue
 * @param {(value: string) => void} onChange
 * @param {string} [emptyCaption] The caption of the value "". Other values are their own captions.
 */
export function createSelect(name, values, selectedValue, onChange, emptyCaption = "") {
  const options = values.map((value) => createElement("option", { value }, value || emptyCaption));
  const element = createElement("select", { ariaLabel: name }, options);
  element.value = selectedValue;
  element.onchange = () => onChange(element.value);
  return element;
}

/** Returns a form with the classes in `selector` that calls `onSubmit` instead of navigating. */
export function createForm(selector, onSubmit, ...children) {
  function handleSubmit(event) {
    event.preventDefault();
    onSubmit();
  }
  return createElement(`form${selector}`, { onsubmit: handleSubmit }, children);
}

/** Returns a code block with the shell command `commandLine` and a button that copies it. */
export function createCommandBlock(commandLine) {
  const copyButton = createButton("Copy", async () => {
    copyButton.textContent = await navigator.clipboard.writeText(commandLine).then(
      () => "Copied",
      () => "Not copied",
    );
  });
  // Each flag is an inline block. Block elements would add line breaks to a copied selection.
  const flags = commandLine
    .split(/ (?=\$?'?--)/)
    .map((flag, index) => [index > 0 && " ", createElement("span", flag)]);
  return createElement(".command", createElement("code", flags), copyButton);
}

/** Returns a thumbnail of the image at `url`. It stays blank if the image fails to load. */
export function createThumbnail(url) {
  const image = createElement("img", { alt: "" });
  async function loadImage() {
    if (!image.isConnected) return;
    const { promise, resolve, reject } = Promise.withResolvers();
    Object.assign(image, { src: url, onload: resolve, onerror: reject });
    await promise.catch(() => image.remove());
  }
  thumbnailQueues.push(thumbnailQueues.shift().then(loadImage));
  return createElement(".thumbnail", image);
}
