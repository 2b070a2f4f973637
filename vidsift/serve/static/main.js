// The entry point. It displays the page that the URL's fragment names, as in #review?run=NAME.

import { clearTransientStatuses, statusElement } from "./actions.js";
import { buildUrl, getJson } from "./api.js";
import { createElement, createErrorMessage, createSpinner, setChildren } from "./dom.js";
import { showErrorsPage } from "./errors_page.js";
import { showLabelPage } from "./label_page.js";
import { showReviewPage } from "./review_page.js";
import { showSearchPage } from "./search_page.js";

/**
 * The argument of each page's function.
 * @typedef {object} PageContext
 * @property {HTMLElement} root The element to render into.
 * @property {Overview} overview
 * @property {Object<string, string>} state The query parameters in the URL's fragment.
 * @property {(changes: object) => void} saveState Updates `state` and the URL, so that the page
 *   can be reloaded or returned to. A null value removes a parameter.
 * @property {AbortSignal} signal Aborts when the user leaves the page.
 */

/**
 * What the server was started with.
 * @typedef {object} Overview
 * @property {?string} videoDirectory The directory to search and label.
 * @property {string[]} runNames
 * @property {string[]} searchModelNames Moment retrieval runs, and "" for training-free search.
 * @property {string[]} qaModelNames
 * @property {string} defaultPage
 */

const PAGES = {
  search: showSearchPage,
  review: showReviewPage,
  label: showLabelPage,
  errors: showErrorsPage,
};
let overview;
let pageController = new AbortController();

async function fetchOverview() {
  const response = await getJson("/api/overview");
  return {
    videoDirectory: response.folder,
    runNames: response.runs,
    searchModelNames: response.finders,
    qaModelNames: response.askers,
    defaultPage: response.first,
  };
}

/** Marks `activeLink` as the current page, and sets the title and the directory's name. */
function updateHeader(activeLink) {
  for (const link of activeLink.parentElement.children)
    link.ariaCurrent = link === activeLink ? "page" : null;
  document.title = `${activeLink.textContent} · vidsift`;
  document.querySelector(".facts").textContent = overview.videoDirectory?.split("/").at(-1) ?? "";
}

async function showCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  clearTransientStatuses();
  const root = createElement("div", createSpinner("Loading"));
  setChildren(document.querySelector("main"), root);
  let displayedHash = location.hash;
  const [, requestedPage, query] = displayedHash.match(/^#?([^?]*)\??(.*)/);
  try {
    overview ??= await fetchOverview();
    if (signal.aborted) return;
    const pageName = Object.hasOwn(PAGES, requestedPage) ? requestedPage : overview.defaultPage;
    const activeLink = document.querySelector(`nav a[href^="#${pageName}"]`);
    updateHeader(activeLink);
    const state = Object.fromEntries(new URLSearchParams(query));
    const saveState = (changes) => {
      // The fragment changes before the hashchange event aborts `signal`.
      if (signal.aborted || location.hash !== displayedHash) return;
      Object.assign(state, changes);
      activeLink.href = buildUrl(`#${pageName}`, state);
      history.replaceState(null, "", activeLink.href);
      displayedHash = location.hash;
    };
    saveState({});
    await PAGES[pageName]({ root, overview, state, saveState, signal });
  } catch (error) {
    setChildren(root, createErrorMessage(error));
  }
}

// Removes the token from the URL. The server has stored it in a cookie.
history.replaceState(null, "", `/${location.hash}`);
document.body.append(statusElement);
addEventListener("hashchange", showCurrentPage);
showCurrentPage();
