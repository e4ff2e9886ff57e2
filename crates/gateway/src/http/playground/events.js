/** @file Reads the server's event stream. `EventSource` cannot post, send a key, or see the comments that hold steps. */

const DATA = "data: ";
const PROGRESS = ": progress ";

/**
 * Yields each event's JSON, and each step as `{type: "progress", step, steps}`.
 * @param {ReadableStream<Uint8Array>} body
 * @returns {AsyncGenerator<any>}
 */
export async function* readEvents(body) {
  for await (const line of readLines(body)) {
    if (line.startsWith(DATA)) yield JSON.parse(line.slice(DATA.length));
    if (line.startsWith(PROGRESS)) yield { ...JSON.parse(line.slice(PROGRESS.length)), type: "progress" };
  }
}

/**
 * An image is one line of many megabytes, so only the new chunk is searched for a line's end.
 * @param {ReadableStream<Uint8Array>} body
 */
async function* readLines(body) {
  const reader = body.getReader();
  const decoder = new TextDecoder();
  let line = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const [first, ...others] = decoder.decode(chunk.value, { stream: true }).split("\n");
    line += first;
    for (const next of others) {
      yield line;
      line = next;
    }
  }
}
