// The review page's progress bar, warnings, and lists of nearby and reviewed labels.

import { getJson } from "./api.js";
import {
  createButton,
  createElement,
  createErrorMessage,
  createProgressBar,
  createTab,
  createTag,
  setChildren,
} from "./dom.js";
import { PagedList } from "./paged_list.js";
import { VERDICT_STYLES } from "./review_form.js";
import { formatNumber } from "./text.js";

/** The caller displays `element`, `progressElement` and `warningsElement`. */
export class ReviewSidebar {
  progressElement = createElement(".progress");
  warningsElement = createElement("div");
  #nearbyRows = createElement("div");
  #tabs = createElement("div");
  #rows = createElement(".rows");
  #showsReviewed = false;
  #reviewedList;
  #navigateToPosition;
  #currentPosition;

  /**
   * @param {string} run
   * @param {(position: number) => void} navigateToPosition Opens a label by its index in the audit.
   * @param {(offset: number) => void} navigateByOffset Opens a label relative to the current one.
   */
  constructor(run, navigateToPosition, navigateByOffset) {
    this.#navigateToPosition = navigateToPosition;
    this.#reviewedList = new PagedList("div", {
      fetchPage: (page) => getJson("/api/verdicts", { run, ...page }),
      renderItem: (item) => this.#renderRow(item),
      getEmptyText: () => "No label has a verdict yet.",
    });
    const toolbar = createElement(
      ".bar",
      this.#tabs,
      createElement("span.gap"),
      createButton("↑", () => navigateByOffset(-1), { key: "K", title: "Previous" }),
      createButton("↓", () => navigateByOffset(1), { key: "J", title: "Next" }),
    );
    this.element = createElement(".card.queue", toolbar, this.#rows);
    this.#selectTab(false);
  }

  /** Displays a response of /api/review. */
  renderReviewState({ position, size, counts, notes: warnings, nearby }) {
    this.#currentPosition = position;
    this.#renderProgress(counts, size);
    setChildren(this.warningsElement, warnings.map(createErrorMessage));
    const rows = nearby.map((item) => this.#renderRow(item));
    setChildren(this.#nearbyRows, rows);
    if (this.#showsReviewed) this.#reviewedList.reloadItems();
  }

  #renderProgress(countByVerdict, labelCount) {
    const entries = Object.entries(countByVerdict).filter(([, count]) => count > 0);
    const reviewedCount = entries.reduce((sum, [, count]) => sum + count, 0);
    const summary = createElement(
      "span",
      createElement("b", formatNumber(reviewedCount)),
      ` of ${formatNumber(labelCount)} reviewed`,
      reviewedCount === labelCount && ". All done.",
    );
    const tags = entries.map(([verdict, count]) =>
      createTag(`${formatNumber(count)} ${verdict}`, VERDICT_STYLES[verdict]),
    );
    setChildren(this.progressElement, summary, createProgressBar(reviewedCount / labelCount), tags);
  }

  #selectTab(showsReviewed) {
    this.#showsReviewed = showsReviewed;
    setChildren(
      this.#tabs,
      createTab("Worst first", !showsReviewed, () => this.#selectTab(false)),
      createTab("Done", showsReviewed, () => this.#selectTab(true)),
    );
    setChildren(this.#rows, showsReviewed ? this.#reviewedList.element : this.#nearbyRows);
    if (showsReviewed) this.#reviewedList.loadFirstPage();
  }

  #renderRow({ position, text, verdict }) {
    return createElement(
      "button.row",
      {
        type: "button",
        onclick: () => this.#navigateToPosition(position),
        ariaCurrent: String(position === this.#currentPosition),
      },
      createElement("small", formatNumber(position + 1)),
      createElement("span", text || "(no text)"),
      verdict && createTag(verdict, VERDICT_STYLES[verdict]),
    );
  }
}
