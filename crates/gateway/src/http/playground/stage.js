/** @file The stage, where the large picture is shown: a preview, or a finished one with its caption. */

import { find, make, setTerms, setText } from "./dom.js";
import { seconds, totalTime } from "./gallery.js";
import { adaptersOf } from "./request.js";

/** @import { Entry } from "./gallery.js" */

const stage = find("stage", HTMLElement);
const blank = find("blank", HTMLParagraphElement);
const image = find("picture", HTMLImageElement);
const caption = find("caption", HTMLElement);
const prompt = find("caption-prompt", HTMLParagraphElement);
const truncated = find("truncated", HTMLParagraphElement);
const warnings = find("warnings", HTMLUListElement);
const facts = find("caption-facts", HTMLDListElement);
const download = find("download", HTMLAnchorElement);

/** A preview is decoded here before it is shown, so that the stage does not flicker. */
const lastPreview = new Image();
/** Whether previews are shown. They are until the user selects a picture in the gallery. */
let following = false;

/** Clears the stage for previews. The caption keeps its room, so that the page does not jump. */
export function follow() {
  following = true;
  image.hidden = blank.hidden = true;
  caption.style.visibility = "hidden";
  stage.scrollIntoView({ block: "nearest" });
}

/** @param {Blob} file */
export async function preview(file) {
  URL.revokeObjectURL(lastPreview.src);
  lastPreview.src = URL.createObjectURL(file);
  await lastPreview.decode();
  if (following) place(lastPreview.src, "Preview", lastPreview.naturalWidth / lastPreview.naturalHeight);
}

/** @param {Entry | undefined} entry */
export function show(entry) {
  following = false;
  image.hidden = caption.hidden = !entry;
  blank.hidden = Boolean(entry);
  caption.style.visibility = "";
  if (!entry) return;

  const { picture, url } = entry;
  const { request, size, stages } = picture;
  const [width, height] = size.split("x").map(Number);
  const guidance = request.guidance_scale ?? request.true_cfg_scale;
  const adapters = adaptersOf(request).map(({ name, scale }) => `${name} × ${scale}`);
  place(url, String(request.prompt), width / height);
  setText(prompt, String(request.prompt));
  truncated.hidden = !picture.truncated;
  warnings.replaceChildren(...picture.warnings.map((warning) => make("li", warning)));
  setTerms(facts, {
    Seed: String(request.seed),
    Size: `${width} × ${height}`,
    Steps: String(picture.steps),
    ...(guidance === undefined ? {} : { Guidance: String(guidance) }),
    ...(adapters.length ? { Adapters: adapters.join(", ") } : {}),
    Time: `${totalTime(picture)} (${seconds(stages.denoise)} denoising)`,
  });
  const time = new Date(picture.created).toISOString().replace(/[-:.]/g, "");
  Object.assign(download, { href: url, download: `omni-${time}-${request.seed}.png` });
}

/**
 * Shows a picture and scrolls to it: on a phone, the gallery may be a long way below the stage.
 * @param {Entry | undefined} entry
 */
export function reveal(entry) {
  show(entry);
  stage.scrollIntoView({ block: "nearest" });
}

/** @param {() => void} onReuse */
export function listen(onReuse) {
  find("reuse", HTMLButtonElement).addEventListener("click", onReuse);
}

/**
 * @param {string} src
 * @param {string} alt
 * @param {number} ratio Width over height.
 */
function place(src, alt, ratio) {
  image.style.setProperty("--ratio", String(ratio));
  Object.assign(image, { src, alt, hidden: false });
}
