// Sending photos, folders and zips to the project.
import { address, announce, refresh, request, store, update } from "./store.js";
import { photos } from "./words.js";

const CLUTTER = /(^|\/)(\.|__MACOSX\/|thumbs\.db$|desktop\.ini$)/i; // what file managers leave in folders

export const chosenFiles = (files) => [...files].map((file) => ({ file, name: file.webkitRelativePath || file.name }));

// The files of a drop, with their paths inside any dropped folders.
export async function droppedFiles(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry());
  return entries.every(Boolean) ? (await Promise.all(entries.map(filesOf))).flat() : chosenFiles(transfer.files);
}

async function filesOf(entry) {
  if (entry.isFile)
    return [{ file: await new Promise((...ends) => entry.file(...ends)), name: entry.fullPath.slice(1) }];
  const reader = entry.createReader();
  const entries = [];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) entries.push(...some);
  return (await Promise.all(entries.map(filesOf))).flat();
}

// The folders that all paths start with, less one if no path goes deeper. The server does the same for a zip.
function countWrappers(files) {
  const folders = files.map(({ name }) => name.split("/").slice(0, -1));
  let common = 0;
  while (folders[0]?.length > common && folders.every((own) => own[common] === folders[0][common])) common++;
  return folders.some((own) => own.length > common) ? common : Math.max(common - 1, 0);
}

let queue = Promise.resolve();

// One drop is one entry of the history. A drop that comes during another waits its turn.
export function upload(files, area, label) {
  const wanted = files.filter(({ name }) => !CLUTTER.test(name));
  update({
    refused: store.upload ? store.refused : [],
    upload: { done: store.upload?.done ?? 0, total: (store.upload?.total ?? 0) + wanted.length },
  });
  queue = queue.then(async () => {
    const wrappers = countWrappers(wanted);
    let [added, edit] = [0, null];
    for (const { file, name } of wanted) {
      const failed = (error) => ({ added: 0, edit, refused: [{ name, reason: error.message }] });
      const outcome = await request(address("upload", { area, label, name, edit, wrappers }), file).catch(failed);
      [added, edit] = [added + outcome.added, outcome.edit];
      update({
        refused: [...store.refused, ...outcome.refused],
        upload: { ...store.upload, done: store.upload.done + 1 },
      });
    }
    await refresh();
    if (store.upload?.done === store.upload?.total) update({ upload: null });
    announce(`Added ${photos(added)}${label ? ` to ${label}` : ""}`, edit);
  });
}
