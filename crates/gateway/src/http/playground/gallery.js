/** @file The pictures drawn so far, newest first. They live in this page's memory only. */

import { find, make } from "./dom.js";

/** @import { Picture } from "./api.js" */
/** @typedef {{picture: Picture, url: string, button: HTMLButtonElement}} Entry */

const CAPACITY = 60;

const section = find("gallery-section", HTMLElement);
const list = find("gallery", HTMLUListElement);

/** @type {Entry[]} */
const entries = [];
/** @type {Entry | undefined} */
export let selected;

/**
 * Adds a picture and selects it.
 * @param {Picture} picture
 * @param {(entry: Entry) => void} onSelect Called when the user comes back to it.
 */
export function add(picture, onSelect) {
  const { prompt, seed } = picture.request;
  const url = URL.createObjectURL(picture.file);
  const thumbnail = Object.assign(make("img"), { src: url, alt: String(prompt) });
  const button = make("button", thumbnail, make("span", `Seed ${seed}`), make("span", totalTime(picture)));
  const entry = { picture, url, button };
  button.addEventListener("click", () => {
    select(entry);
    onSelect(entry);
  });

  entries.unshift(entry);
  list.prepend(make("li", button));
  for (const old of entries.splice(CAPACITY)) {
    old.button.parentElement?.remove();
    URL.revokeObjectURL(old.url);
  }
  section.hidden = false;
  select(entry);
}

/**
 * From the request's arrival at the server until the file was made.
 * @param {Picture} picture
 */
export function totalTime({ stages }) {
  return seconds(Object.values(stages).reduce((sum, time) => sum + time, 0));
}

/** @param {number} time */
export function seconds(time) {
  return `${time.toFixed(time < 10 ? 2 : 1)} s`;
}

/** @param {Entry} entry */
function select(entry) {
  selected?.button.removeAttribute("aria-current");
  entry.button.setAttribute("aria-current", "true");
  selected = entry;
}
