// A list whose items are loaded from the server one page at a time.

import { createButton, createElement, createErrorMessage, setChildren } from "./dom.js";
import { waitForPointerRelease } from "./pointer.js";
import { formatNumber } from "./text.js";

const PAGE_SIZE = 12;
const MAX_PAGE_SIZE = 60; // The server's limit.

/** A list with a button that loads more items. The caller displays `element`. */
export class PagedList {
  #options;
  #items = [];
  #totalCount = 0;
  #selectedIndex = -1;
  #requestId = 0;
  #isStale = true; // Whether `#items` predate the last `loadFirstPage` or `reloadItems`.
  #footer = createElement("div");
  #list;

  /**
   * @param {string} selector The tag name and classes of the items' container.
   * @param {object} options
   * @param {(page: {start: number, page_size: number}) => Promise} options.fetchPage Resolves to
   *   {count, items}, where `count` is the total over all pages.
   * @param {(item: object) => HTMLElement} options.renderItem
   * @param {() => string} [options.getEmptyText] Returns the text of an empty list.
   * @param {(item: object) => void} [options.onSelect] If it is set, a click selects an item.
   * @param {(page: object) => void} [options.onLoad] Receives the last result of `fetchPage`.
   * @param {() => void} [options.onError] Is called if a failed request left the list empty.
   */
  constructor(selector, options) {
    this.#options = options;
    this.#list = createElement(selector);
    this.element = createElement(".paged", this.#list, this.#footer);
  }

  /** Replaces all items. Resolves to false if that failed or a later request superseded it. */
  loadFirstPage() {
    this.#isStale = true;
    this.#selectedIndex = -1;
    return this.#loadItems(PAGE_SIZE);
  }

  /** Reloads as many items as are displayed. */
  reloadItems() {
    this.#isStale = true;
    return this.#loadItems(Math.max(this.#items.length, PAGE_SIZE));
  }

  /** Highlights the item at `selectedIndex`, and passes it to `onSelect`. */
  selectItem(selectedIndex) {
    this.#selectedIndex = selectedIndex;
    for (const [index, child] of [...this.#list.children].entries())
      child.ariaCurrent = String(index === selectedIndex);
    if (selectedIndex in this.#items) this.#options.onSelect(this.#items[selectedIndex]);
  }

  /** Moves the selection by `offset` items, loads that item if necessary, and scrolls to it. */
  async moveSelection(offset) {
    const index = this.#selectedIndex + offset;
    if (this.#isStale || index < 0 || index >= this.#totalCount) return;
    this.#selectedIndex = index;
    if (index >= this.#items.length && !(await this.#loadItems(index + PAGE_SIZE))) return;
    this.selectItem(this.#selectedIndex);
    this.#list.children[this.#selectedIndex]?.scrollIntoView({ block: "nearest" });
  }

  /** Fetches pages until the list has `targetCount` items. Resolves to whether it was updated. */
  async #loadItems(targetCount) {
    const requestId = ++this.#requestId;
    const items = this.#isStale ? [] : [...this.#items];
    let page;
    let loadError;
    try {
      do {
        const pageSize = Math.min(targetCount - items.length, MAX_PAGE_SIZE);
        page = await this.#options.fetchPage({ start: items.length, page_size: pageSize });
        items.push(...page.items);
      } while (page.items.length && items.length < Math.min(targetCount, page.count));
    } catch (error) {
      loadError = error;
    }
    await waitForPointerRelease();
    if (requestId !== this.#requestId) return false;
    if (this.#isStale) setChildren(this.#list);
    if (loadError) {
      // The "more" button stays, so that the user can retry.
      const moreButton = this.#isStale ? null : this.#footer.querySelector("button");
      setChildren(this.#footer, createErrorMessage(loadError), moreButton);
      if (this.#isStale) this.#options.onError?.();
      return false;
    }
    this.#items = items;
    this.#totalCount = page.count;
    this.#isStale = false;
    this.#renderNewItems();
    this.#renderFooter();
    this.#options.onLoad?.(page);
    return true;
  }

  #renderNewItems() {
    const { renderItem, onSelect } = this.#options;
    for (let index = this.#list.children.length; index < this.#items.length; index++) {
      const element = this.#list.appendChild(renderItem(this.#items[index]));
      if (onSelect) element.addEventListener("click", () => this.selectItem(index));
    }
  }

  #renderFooter() {
    const { getEmptyText } = this.#options;
    const remainingCount = this.#totalCount - this.#items.length;
    const loadNextPage = () => this.#loadItems(this.#items.length + PAGE_SIZE);
    setChildren(
      this.#footer,
      remainingCount > 0 &&
        createButton(`${formatNumber(remainingCount)} more`, loadNextPage, { style: "more" }),
      !this.#totalCount && getEmptyText && createElement("p.notes", getEmptyText()),
    );
  }
}
