/** @file The API key: asked for when the server wants one, and remembered by this tab alone. */

import { find, setText } from "./dom.js";

const STORED_AS = "omni-api-key";

const form = find("key-form", HTMLFormElement);
const input = find("key", HTMLInputElement);
const message = find("key-message", HTMLParagraphElement);

export let value = storage()?.getItem(STORED_AS) ?? "";

/** Asks for a key, since the server has refused the present one or the lack of one. */
export function ask() {
  const wrong = "The server refused that key. Check it and try again.";
  setText(message, value ? wrong : "This server needs a key. It is kept in this tab until you close it.");
  input.setAttribute("aria-invalid", String(Boolean(value)));
  storage()?.removeItem(STORED_AS);
  form.hidden = false;
  input.focus();
  input.select();
}

/** Keeps the key that the server has accepted. */
export function accept() {
  if (form.hidden) return;
  if (form.contains(document.activeElement)) find("prompt", HTMLTextAreaElement).focus();
  form.hidden = true;
  input.value = "";
  storage()?.setItem(STORED_AS, value);
}

/** @param {() => void} onEntered */
export function listen(onEntered) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    value = input.value.trim();
    setText(message, "Checking the key…");
    onEntered();
  });
}

/** A browser that blocks cookies throws here. The key then lasts until the page is reloaded. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return undefined;
  }
}
