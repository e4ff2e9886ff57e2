/** @file The form: from its fields to a request, and back. */

import { find, setText } from "./dom.js";

/** @import { Model } from "./api.js" */
/** @import { ImageRequest } from "./request.js" */

/** The scale at which each kind of guidance does nothing. */
const NEUTRAL = { guidance_scale: 0, true_cfg_scale: 1 };
const SIDE_MULTIPLE = 16;

const form = find("form", HTMLFormElement);
const prompt = find("prompt", HTMLTextAreaElement);
const [width, height, steps, guidance, seed, negative] = [
  "width",
  "height",
  "steps",
  "guidance",
  "seed",
  "negative",
].map((id) => find(id, HTMLInputElement));
const negativeRow = find("negative-row", HTMLDivElement);
const hint = find("settings-hint", HTMLParagraphElement);
const generate = find("generate", HTMLButtonElement);

/** @type {keyof typeof NEUTRAL} */
let guidanceField = "guidance_scale";

/**
 * Shows the model's defaults as placeholders, so that they never overwrite what was typed.
 * @param {Model} model
 */
export function adopt({ defaults }) {
  guidanceField = "true_cfg_scale" in defaults ? "true_cfg_scale" : "guidance_scale";
  [width.placeholder, height.placeholder] = defaults.size.split("x");
  steps.placeholder = String(defaults.num_inference_steps);
  guidance.placeholder = String(defaults[guidanceField]);
  guidance.disabled = false;
  setText(hint, `Empty fields use the defaults. Guidance is off at ${NEUTRAL[guidanceField]}.`);
  changed();
}

/** @returns {ImageRequest} */
export function read() {
  const seedText = seed.value.trim();
  return {
    prompt: prompt.value,
    negative_prompt: (isGuided() && negative.value) || undefined,
    size: (width.value + height.value).trim() ? `${effective(width)}x${effective(height)}` : undefined,
    num_inference_steps: numberIn(steps.value),
    [guidanceField]: numberIn(guidance.value),
    seed: /^-?\d+$/.test(seedText) ? BigInt(seedText) : seedText || undefined,
  };
}

/** @param {ImageRequest} request */
export function fill(request) {
  const text = (/** @type {string} */ name) => String(request[name] ?? "");
  negative.value = text("negative_prompt");
  [width.value, height.value = ""] = text("size").split("x");
  steps.value = text("num_inference_steps");
  guidance.value = text(guidanceField);
  seed.value = text("seed");
  setPrompt(text("prompt"));
}

/** @param {string} text */
export function setPrompt(text) {
  prompt.value = text;
  changed();
  generate.focus();
}

/**
 * The label and the controls of one of the API's fields, if the form has it.
 * @param {string} name
 * @returns {{label: string, controls: HTMLElement[]} | undefined}
 */
export function fieldFor(name) {
  return {
    prompt: { label: "Prompt", controls: [prompt] },
    negative_prompt: { label: "Negative prompt", controls: [negative] },
    size: { label: "Size", controls: [width, height] },
    num_inference_steps: { label: "Steps", controls: [steps] },
    [guidanceField]: { label: "Guidance", controls: [guidance] },
    seed: { label: "Seed", controls: [seed] },
  }[name];
}

/**
 * A disabled button would lose the focus.
 * @param {boolean} busy
 */
export function setBusy(busy) {
  generate.setAttribute("aria-disabled", String(busy));
}

/** @param {{onChange: () => void, onSubmit: () => void}} listeners */
export function listen({ onChange, onSubmit }) {
  form.addEventListener("input", onChange);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit();
  });
}

function changed() {
  form.dispatchEvent(new Event("input"));
}

/** @param {HTMLInputElement} input */
function effective(input) {
  return input.value.trim() || input.placeholder;
}

/** @param {string} text */
function numberIn(text) {
  if (!text.trim()) return undefined;
  // In many countries, a phone's keypad has only a decimal comma.
  const number = Number(text.replace(",", "."));
  return Number.isFinite(number) ? number : text;
}

function isGuided() {
  return Number(numberIn(effective(guidance))) > NEUTRAL[guidanceField];
}

/**
 * Gives the picture another shape, with about the area of the model's default.
 * @param {number} ratio Width over height.
 */
function reshape(ratio) {
  const area = Number(width.placeholder) * Number(height.placeholder);
  if (!area) return;
  const side = (/** @type {number} */ square) => String(Math.round(Math.sqrt(square) / SIDE_MULTIPLE) * SIDE_MULTIPLE);
  [width.value, height.value] = [side(area * ratio), side(area / ratio)];
  changed();
}

form.addEventListener("input", () => {
  negativeRow.hidden = !isGuided();
});

for (const button of find("shapes", HTMLDivElement).querySelectorAll("button")) {
  button.addEventListener("click", () => reshape(Number(button.value)));
}

prompt.addEventListener("keydown", (event) => {
  // An input method confirms its text with Enter. Safari reports that only as key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!event.repeat) form.requestSubmit();
});
