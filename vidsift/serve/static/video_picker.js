// A grid of the directory's videos, which can be filtered by name.

import { buildUrl, getJson } from "./api.js";
import { createElement, createFilterInput, createThumbnail, setChildren } from "./dom.js";
import { PagedList } from "./paged_list.js";
import { formatCount } from "./text.js";

/**
 * Returns a button that shows a frame of a video above `children`.
 * @param {{video: string, time?: number}} frame `time` is in seconds, and defaults to the middle.
 * @param {...Node} children
 */
export function createVideoCard(frame, ...children) {
  const thumbnail = createThumbnail(buildUrl("/media/frame", frame));
  const caption = createElement(".about", children);
  return createElement("button.result", { type: "button" }, thumbnail, caption);
}

/**
 * Returns the grid of videos with its filter.
 * @param {(video: {name: string, path_id: string}) => void} onSelect
 */
export function createVideoPicker(onSelect) {
  const title = createElement("h3", "Videos");
  const filterInput = createFilterInput(() => list.loadFirstPage(), {
    type: "search",
    placeholder: "Filter by name",
    ariaLabel: "Filter by name",
  });
  let isFirstRequest = true;
  const list = new PagedList(".results", {
    fetchPage(page) {
      // `fresh` makes the server scan the directory again.
      const fresh = isFirstRequest ? true : null;
      isFirstRequest = false;
      return getJson("/api/videos", { text: filterInput.value, fresh, ...page });
    },
    renderItem: (video) =>
      createVideoCard({ video: video.path_id }, createElement("b", video.name)),
    getEmptyText: () =>
      filterInput.value ? "No video name matches the filter." : "The directory has no video files.",
    onLoad: ({ count }) => setChildren(title, formatCount(count, "video")),
    onSelect,
  });
  list.loadFirstPage();
  return createElement("div", createElement(".bar", title, filterInput), list.element);
}
