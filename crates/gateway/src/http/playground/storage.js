/**
 * @file What the browser keeps between visits: the form in local storage, and the pictures in IndexedDB.
 *
 * Each has a version, to be raised when its shape changes. What another version stored is not read.
 */

/** @import { Picture } from "./api.js" */

const FORM_VERSION = 1;
const GALLERY_VERSION = 1;
/** Servers behind one proxy share an origin, and differ in their prefix. */
const FORM_KEY = `omni-form:${location.pathname}`;
const DATABASE = `omni-gallery:${location.pathname}`;
const PICTURES = "pictures";

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @returns {Record<string, unknown>} Empty if nothing readable is stored. */
export function loadForm() {
  try {
    const { version, fields } = JSON.parse(localStorage.getItem(FORM_KEY) ?? "{}");
    return version === FORM_VERSION ? { ...fields } : {};
  } catch {
    return {};
  }
}

/** @param {Record<string, unknown>} fields */
export function saveForm(fields) {
  try {
    localStorage.setItem(FORM_KEY, JSON.stringify({ version: FORM_VERSION, fields }));
  } catch {
    // Storage is blocked or full. The form still works, and lasts until a reload.
  }
}

/** @returns {Promise<Picture[]>} Oldest first. */
export function loadPictures() {
  return transact("readonly", (store) => store.getAll());
}

/** @param {Picture} picture */
export function savePicture(picture) {
  return transact("readwrite", (store) => store.put(picture));
}

/** @param {Picture} picture */
export function deletePicture(picture) {
  return transact("readwrite", (store) => store.delete(picture.created));
}

/**
 * Resolves once the transaction is committed, and rejects if storage is blocked, full or of a later version.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest<T>} makeRequest
 * @returns {Promise<T>}
 */
async function transact(mode, makeRequest) {
  const transaction = (await (database ??= open())).transaction(PICTURES, mode);
  const request = makeRequest(transaction.objectStore(PICTURES));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE, GALLERY_VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(PICTURES, { keyPath: "created" });
    request.onerror = (event) => {
      event.preventDefault();
      reject(request.error);
    };
    request.onsuccess = () => {
      // An open connection would block a later version's upgrade in another tab.
      request.result.onversionchange = () => request.result.close();
      resolve(request.result);
    };
  });
}
