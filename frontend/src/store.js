// What the whole page shares, and the requests that change it. The server holds the truth, and is asked every second.
import { useEffect, useReducer, useRef, useState } from "preact/hooks";

const POLL_MS = 1000;
const BUSY_POLL_MS = 250;

export const store = {
  project: null, // the answer of /api/state
  offline: null, // why the server cannot be reached
  notice: null, // { text, isError, edit }
  upload: null, // { done, total }
  refused: [], // the files of the last upload that were left out
  edits: [], // this tab's own, for Undo
};
let redraw = () => {};

export function update(changes) {
  Object.assign(store, changes);
  redraw();
}

export function useStore() {
  redraw = useReducer((count) => count + 1, 0)[1];
  useEffect(() => void poll(), []);
  return store;
}

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return `/api/${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

// With a body, it is a POST: of a file as it is, or of anything else as JSON.
export async function request(url, body) {
  const json = { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const options = body === undefined ? {} : { method: "POST", ...(body instanceof Blob ? { body } : json) };
  const response = await fetch(url, options).catch(() => {
    throw new Error("The studio is not running. Start it again, and open the address that it prints");
  });
  if (response.status === 401) throw new Error("The studio was restarted. Open the new address that it printed");
  const answer = await response.json().catch(() => null);
  if (!response.ok) throw new Error(answer?.error ?? "Something went wrong. The studio's terminal has the details");
  return answer;
}

let asked = 0;

export async function refresh() {
  const number = ++asked;
  const changes = await request(address("state")).then(
    (project) => ({ project, offline: null }),
    (error) => ({ offline: error.message }),
  );
  if (number === asked) update(changes);
}

async function poll(waited = POLL_MS) {
  const isDue = waited >= POLL_MS || store.project?.job?.status === "running";
  if (isDue && (!document.hidden || !store.project)) await refresh();
  setTimeout(poll, BUSY_POLL_MS, (isDue ? 0 : waited) + BUSY_POLL_MS);
}

export function announce(text, edit) {
  update({ notice: { text, edit }, edits: edit ? [...store.edits, edit] : store.edits });
}

// Changes the project, and says what happened. Returns whether it worked.
export async function act(path, body = {}) {
  try {
    const done = await request(address(path), body);
    const skipped = done?.skipped ? `. ${done.skipped} had changed or had no suggestion, and stayed as they were` : "";
    await refresh();
    if (done?.title) announce(done.title + skipped, done.edit);
    return true;
  } catch (error) {
    update({ notice: { text: error.message, isError: true } });
    await refresh();
    return false;
  }
}

export function undo(edit = store.edits.at(-1)) {
  update({ edits: store.edits.filter((own) => own !== edit) });
  return edit && act("undo", { edit });
}

// The answer at an address, fetched again whenever the project changes. One request runs at a time.
export function useAnswer(url) {
  const [result, setResult] = useState({});
  const wanted = useRef({});
  wanted.current.url = url;
  wanted.current.revision = store.project.revision;
  async function load() {
    const { url, revision, isBusy } = wanted.current;
    if (isBusy) return;
    wanted.current.isBusy = true;
    setResult(
      await request(url).then(
        (answer) => ({ answer }),
        (error) => ({ error: error.message }),
      ),
    );
    wanted.current.isBusy = false;
    if (url !== wanted.current.url || revision !== wanted.current.revision) load();
  }
  useEffect(() => void load(), [url, store.project.revision]);
  return result;
}
