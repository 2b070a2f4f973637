// The queue of requests that change a file, and the status line of each. All pages use the same
// queue, so a failure is reported even after the user has left the page that caused it.

import { createButton, createElement, setChildren } from "./dom.js";

/**
 * One status line.
 * @typedef {object} Status
 * @property {"pending" | "unsaved" | "failed" | "saved" | "rejected" | "ignored"} state
 * @property {string} title
 * @property {string | Array<string | Node>} text
 * @property {HTMLElement[]} [buttons]
 */

// A status in one of these states stays until it is replaced or dismissed, and the browser asks
// for confirmation before it closes the tab. Any other status lasts until the next action.
const PERSISTENT_STATES = ["pending", "unsaved", "failed"];

const statusByKey = new Map();
let queueTail = Promise.resolve();

/** The container of all status lines. */
export const statusElement = createElement(".message", { role: "status" });

/**
 * Displays a status line, which replaces any earlier line with the same `key`.
 * @param {string} key
 * @param {Status} status
 */
export function setStatus(key, { state, title, text, buttons = [] }) {
  const element = statusByKey.get(key)?.element ?? statusElement.appendChild(createElement("div"));
  function dismissStatus(event) {
    // The second click of a double-click would dismiss the next line.
    if (event.detail <= 1) clearStatus(key);
  }
  element.className = state;
  setChildren(
    element,
    createElement("p", createElement("b", `${title}: `), text),
    buttons,
    state === "failed" && createButton("Dismiss", dismissStatus),
  );
  statusByKey.set(key, { state, element });
}

/** Removes the status line with `key`, if there is one. */
export function clearStatus(key) {
  statusByKey.get(key)?.element.remove();
  statusByKey.delete(key);
}

/** Removes every status line whose state is not in `PERSISTENT_STATES`. */
export function clearTransientStatuses() {
  for (const [key, { state }] of statusByKey)
    if (!PERSISTENT_STATES.includes(state)) clearStatus(key);
}

/** Replaces the previous action's status with `text`, the reason why a form is invalid. */
export function reportInvalidInput(text) {
  clearTransientStatuses();
  setStatus("input", { state: "rejected", title: "Not saved", text });
}

/** Displays `text`, the reason why a key press or click had no effect. */
export function reportIgnoredInput(text) {
  setStatus("input", { state: "ignored", title: "Ignored", text });
}

/**
 * Runs an action after all earlier ones have finished, and displays its status.
 * @param {object} action
 * @param {string} action.key Identifies the status line.
 * @param {string} action.description Describes the values that are being saved.
 * @param {() => Promise<Partial<Status>>} action.execute Sends one request, with the values that
 *   were read at the time of the key press or click, and resolves to the status to display.
 * @param {(error: Error) => Partial<Status>} [action.getFailureStatus] Returns overrides of the
 *   default failure status.
 * @returns {Promise<?Error>} The error that `execute` threw, or null.
 */
export function enqueueAction({ key, description, execute, getFailureStatus = () => ({}) }) {
  clearTransientStatuses();
  setStatus(key, { state: "pending", title: "Saving", text: description });
  queueTail = queueTail.then(async () => {
    try {
      const result = await execute();
      setStatus(key, { state: "saved", text: description, ...result });
      return null;
    } catch (error) {
      // Without an HTTP status, the response may have been lost after the file was written.
      const title = error.status ? "Not saved" : "Not confirmed";
      const text = [description, createElement("br"), error.message];
      setStatus(key, { state: "failed", title, text, ...getFailureStatus(error) });
      return error;
    }
  });
  return queueTail;
}

addEventListener("beforeunload", (event) => {
  if (statusByKey.values().some(({ state }) => PERSISTENT_STATES.includes(state)))
    event.preventDefault();
});
