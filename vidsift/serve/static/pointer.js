// Makes a click apply to the element that was on screen when the press began.

import { reportIgnoredInput } from "./actions.js";
import { createButton } from "./dom.js";

const DOUBLE_CLICK_MILLISECONDS = 500;
const DOUBLE_CLICK_PIXELS = 8;

let activePress = null;
let pressTimeStamp = 0;
let previousClick = null;

/**
 * Resolves once the pointer is not pressing a button or an editable track. A page awaits it before
 * it replaces elements, since the browser drops a click on an element that was replaced during
 * the press.
 */
export async function waitForPointerRelease() {
  while (activePress) await activePress.promise;
}

/**
 * Returns a button for an action that changes a file. It ignores the second click of a
 * double-click, which may arrive after the next label is displayed. The parameters are those of
 * `createButton`.
 */
export function createActionButton(caption, onClick, options) {
  function handleClick(event) {
    if (isRepeatedClick(event)) return reportIgnoredInput("the second click of a double-click.");
    if (event.detail) {
      previousClick = event;
      event.currentTarget.blur(); // Otherwise Space would click it again instead of pausing.
    }
    onClick();
  }
  return createButton(caption, handleClick, options);
}

function isRepeatedClick(event) {
  if (event.detail !== 1) return event.detail > 1; // `detail` is 0 for a click from the keyboard.
  if (previousClick === null) return false;
  // Touch screens and remote desktops may report each click of a double-click as the first.
  const elapsedMilliseconds = pressTimeStamp - previousClick.timeStamp;
  const distancePixels = Math.hypot(
    event.screenX - previousClick.screenX,
    event.screenY - previousClick.screenY,
  );
  return elapsedMilliseconds < DOUBLE_CLICK_MILLISECONDS && distancePixels < DOUBLE_CLICK_PIXELS;
}

function startPress(event) {
  pressTimeStamp = event.timeStamp;
  activePress?.resolve();
  const isTracked = event.button === 0 && event.target.closest("button, summary, .editable");
  activePress = isTracked ? Promise.withResolvers() : null;
}

function endPress() {
  const press = activePress;
  // The timer fires after the click event that follows pointerup.
  setTimeout(() => {
    if (activePress === press) activePress = null;
    press?.resolve();
  });
}

addEventListener("pointerdown", startPress);
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"])
  addEventListener(type, endPress);

// Holding Enter would otherwise click the focused button, or submit its form, repeatedly.
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault();
});
