// Formats values for display, and parses values that the user types.

const TIME_PATTERN =
  /^(?:(?:(\d+):(?=[0-5]?\d:))?(\d+):(?=[0-5]?\d(?!\d)))?(\d+[.,]?\d*|[.,]\d+) ?s?$/i;
// Text such as 1,234 is rejected, since it could mean either 1.234 or 1234.
const THOUSANDS_PATTERN = /^[1-9]\d{0,2},\d{3}(?!\d)/;

/**
 * Parses a time such as `62.5`, `62,5`, `62.5 s`, `1:02.5` or `0:01:02.5`.
 * @param {string} text
 * @param {string} fieldName The input's name, for the error message.
 * @returns {number} The time in seconds.
 * @throws {Error} If `text` is not a time.
 */
export function parseSeconds(text, fieldName) {
  const normalized = text.normalize("NFKC").trim();
  const match = THOUSANDS_PATTERN.test(normalized) ? null : TIME_PATTERN.exec(normalized);
  if (!match) throw new Error(`${fieldName} must be a time such as 62.5 or 1:02.5, not "${text}".`);
  const [, hours = 0, minutes = 0, seconds] = match;
  return 3600 * hours + 60 * minutes + Number(seconds.replace(",", "."));
}

/** Splits `text` at each `|`, and returns the parts that are not empty, trimmed. */
export function parseOptionList(text) {
  return text
    .split("|")
    .map((part) => part.trim())
    .filter(Boolean);
}

/** Returns `number` with thousands separators, such as `1,234`. */
export function formatNumber(number) {
  return number.toLocaleString("en-US");
}

/** Returns `count` and the singular or plural of `noun`, such as `2 videos`. */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Returns `fraction`, clamped to the range 0 to 1, as a CSS percentage. */
export function formatCssPercent(fraction) {
  return `${100 * Math.min(Math.max(fraction, 0), 1)}%`;
}

/** Returns `seconds` as `m:ss.s`, or as `h:mm:ss.s` from one hour. */
export function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  const minutes = Math.floor(tenths / 600);
  const secondsText = ((tenths % 600) / 10).toFixed(1).padStart(4, "0");
  if (minutes < 60) return `${minutes}:${secondsText}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${secondsText}`;
}

/** Returns the window from `start` to `end` seconds as `m:ss.s – m:ss.s`. */
export function formatWindow([start, end]) {
  return `${formatTime(start)} – ${formatTime(end)}`;
}

/** Returns a label's `text`, `answer` and `window` as one line, without those that are absent. */
export function formatLabel({ text, answer, window }) {
  const parts = [text];
  if (answer) parts.push(`→ ${answer}`);
  if (window) parts.push(`(${formatWindow(window)})`);
  return parts.filter(Boolean).join(" ");
}
