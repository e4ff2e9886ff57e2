/** @file Connects the parts of the page to the server. One request runs at a time. */

import { ApiError, draw, getStatus } from "./api.js";
import * as curl from "./curl.js";
import * as examples from "./examples.js";
import * as form from "./form.js";
import * as gallery from "./gallery.js";
import * as key from "./key.js";
import * as problem from "./problem.js";
import * as progress from "./progress.js";
import * as server from "./server.js";
import * as stage from "./stage.js";

const POLL_MS = 1000;

/** @type {AbortController | undefined} */
let running;
/** The server counts each refusal as a failed request, so polling stops until there is another key. */
let locked = false;

async function generate() {
  if (running) return;
  const { signal } = (running = new AbortController());
  let drawn = false;
  problem.clear();
  form.setBusy(true);
  progress.begin();
  try {
    const listeners = { onAccepted: stage.follow, onStep: progress.advance, onPreview: stage.preview };
    gallery.add(await draw(form.read(), { key: key.value, signal, ...listeners }), stage.reveal);
    drawn = true;
  } catch (error) {
    if (signal.aborted) problem.showCancelled();
    else problem.show(error);
    if (isRefusedKey(error)) lock();
  } finally {
    running.abort();
    running = undefined;
    form.setBusy(false);
    progress.end(drawn);
    stage.show(gallery.selected);
  }
}

async function refresh() {
  const sent = key.value;
  const status = await getStatus(sent).catch((error) => (isRefusedKey(error) ? "locked" : "unreachable"));
  if (sent !== key.value) return;
  if (status === "locked") return lock();
  if (status === "unreachable") return server.showUnreachable();
  key.accept();
  server.show(status);
  examples.show(status.root, form.setPrompt);
  if (status.model) form.adopt(status.model);
}

async function poll() {
  if (!locked && !document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

function lock() {
  locked = true;
  server.showLocked();
  key.ask();
  showCommand();
}

function showCommand() {
  curl.show(form.read(), locked || Boolean(key.value));
}

/** @param {unknown} error */
function isRefusedKey(error) {
  return error instanceof ApiError && error.code === 401;
}

form.listen({ onChange: showCommand, onSubmit: generate });
progress.listen(() => running?.abort());
stage.listen(() => gallery.selected && form.fill(gallery.selected.picture.request));
key.listen(() => {
  locked = false;
  problem.clear();
  refresh();
});
showCommand();
poll();
