/** @file The form's list of adapters. An adapter is in use while its strength is not empty. */

import { find, make, setText } from "./dom.js";

/** @typedef {{name: string, item: HTMLLIElement, box: HTMLInputElement, note: HTMLElement, strength: HTMLInputElement}} Row */

const section = find("adapters", HTMLFieldSetElement);
const list = find("adapter-list", HTMLUListElement);

/** @type {Map<string, Row>} */
const rows = new Map();
/**
 * The server's adapters, once it has named them.
 * @type {Set<string> | undefined}
 */
let offered;

/** @param {string[]} names The adapters that the server has now. */
export function offer(names) {
  offered = new Set(names);
  names.forEach(rowFor);
  update();
}

/** The adapters in use, by name, so that the same choice always makes the same request. */
export function inUse() {
  return [...rows.values()].filter(isInUse).sort((first, second) => (first.name < second.name ? -1 : 1));
}

/** @param {[name: string, strength: string][]} choice The adapters to use. All others are turned off. */
export function choose(choice) {
  for (const { strength } of rows.values()) strength.value = "";
  for (const [name, strength] of choice) rowFor(name).strength.value = strength;
  update();
}

/** @param {Row} row */
function isInUse({ strength }) {
  return Boolean(strength.value.trim());
}

/** An adapter that the server lacks stays listed while it is in use: dropping it would change the picture unnoticed. */
function update() {
  for (const row of rows.values()) {
    row.box.checked = isInUse(row);
    setText(row.note, offered && !offered.has(row.name) ? "Not on this server" : "");
    if (row.box.checked || offered?.has(row.name) || row.item.contains(document.activeElement)) continue;
    row.item.remove();
    rows.delete(row.name);
  }
  section.hidden = !rows.size;
}

/**
 * Returns an adapter's row. A new one is put in its place by name, without moving a row that may have the focus.
 * @param {string} name
 */
function rowFor(name) {
  const known = rows.get(name);
  if (known) return known;

  const box = Object.assign(make("input"), { type: "checkbox" });
  const strength = Object.assign(make("input"), { placeholder: "Off", spellcheck: false });
  const note = make("small");
  const strengthLabel = Object.assign(make("span", `Strength of ${name}`), { className: "unseen" });
  const item = make("li", make("label", box, make("bdi", name)), note, make("label", strengthLabel, strength));
  box.addEventListener("input", () => (strength.value = box.checked ? "1" : ""));
  strength.addEventListener("input", update);

  const row = { name, item, box, note, strength };
  list.insertBefore(item, list.children[[...rows.keys()].filter((other) => other < name).length] ?? null);
  rows.set(name, row);
  return row;
}
