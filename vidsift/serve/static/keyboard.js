// Single-key shortcuts.

/**
 * Binds shortcuts until `signal` aborts. They are inactive while a form field has the focus, and
 * Escape removes that focus.
 * @param {AbortSignal} signal
 * @param {Object<string, (event: KeyboardEvent) => void>} handlersByKey Letters are lowercase.
 * @param {string} [repeatableKeys] The keys whose handler repeats while they are held down.
 */
export function bindShortcuts(signal, handlersByKey, repeatableKeys = "") {
  function handleKeyDown(event) {
    if (event.target.matches("input, textarea, select")) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const clicksButton = key === " " && event.target.matches(":is(button, summary):focus-visible");
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (clicksButton || hasModifier || !handlersByKey[key]) return;
    event.preventDefault();
    if (!event.repeat || repeatableKeys.includes(key)) handlersByKey[key](event);
  }
  document.addEventListener("keydown", handleKeyDown, { signal });
}
