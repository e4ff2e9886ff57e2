/** @file Says why a request gave no picture, and marks the field to change. */

import { ApiError } from "./api.js";
import { find, make } from "./dom.js";
import { fieldFor } from "./form.js";

const box = find("problem", HTMLParagraphElement);

/** @type {HTMLElement[]} */
const marked = [];

/** @param {unknown} error */
export function show(error) {
  if (!(error instanceof ApiError)) {
    say("The connection to the server failed before the picture came. Check that it is running, and try again.");
  } else if (error.code === 401) {
    say("The API key is missing or wrong. Enter it above.");
  } else if (error.code === 429 && error.retryAfter) {
    say(`The queue is full. Try again in about ${error.retryAfter} s.`, "caution");
  } else {
    blame(error);
  }
}

export function showCancelled() {
  box.dataset.tone = "";
  box.replaceChildren("Cancelled.");
}

export function clear() {
  box.replaceChildren();
  for (const control of marked.splice(0)) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}

/**
 * Calls the field by its label rather than by its name in the API.
 * @param {ApiError} error
 */
function blame({ message, param }) {
  const field = fieldFor(param);
  if (!field) return say(`${message.charAt(0).toUpperCase()}${message.slice(1)}.`);
  const name = `\`${param}\``;
  say(`${field.label}${message.startsWith(name) ? message.slice(name.length) : `: ${message}`}.`);
  marked.push(...field.controls);
  for (const control of marked) {
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-describedby", box.id);
  }
  marked[0].focus();
}

/**
 * @param {string} text What is between backticks is set as code.
 * @param {"bad" | "caution"} [tone]
 */
function say(text, tone = "bad") {
  box.dataset.tone = tone;
  box.replaceChildren(...text.split("`").map((part, index) => (index % 2 ? make("code", part) : part)));
  box.scrollIntoView({ block: "nearest" });
}
