/** @file The bar that follows a request, and the ways to cancel it. */

import { find, setText } from "./dom.js";

const activity = find("activity", HTMLDivElement);
const label = find("step", HTMLSpanElement);
const bar = find("progress", HTMLProgressElement);
const cancel = find("cancel", HTMLButtonElement);
const outcome = find("outcome", HTMLParagraphElement);

export function begin() {
  bar.value = 0;
  setText(label, "Waiting to start");
  setText(outcome, "Generating. Press Escape to cancel.");
  activity.hidden = false;
}

/**
 * @param {number} step
 * @param {number} steps
 */
export function advance(step, steps) {
  bar.value = step / steps;
  setText(label, step < steps ? `Step ${step} of ${steps}` : "Decoding");
}

/** @param {boolean} drawn */
export function end(drawn) {
  if (document.activeElement === cancel) find("generate", HTMLButtonElement).focus({ preventScroll: true });
  activity.hidden = true;
  setText(outcome, drawn ? "The picture is ready." : "");
}

/** @param {() => void} onCancel */
export function listen(onCancel) {
  cancel.addEventListener("click", onCancel);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) onCancel();
  });
}
