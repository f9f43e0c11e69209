// What outlasts a reload. Runs are large, so they go to IndexedDB. What is the tab's own goes to its session storage.

const KEPT_RUNS = 200;
// One origin may have several servers, each under its prefix.
const NAME = `logitline ${new URL(".", document.baseURI).pathname}`;

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open(NAME, 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("runs", { keyPath: "id" });
const database = done(opening);

async function write(change) {
  const transaction = (await database).transaction("runs", "readwrite");
  change(transaction.objectStore("runs"));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Oldest first. Where the browser stores nothing, saving says so. */
export async function loadRuns() {
  const read = database.then((open) => done(open.transaction("runs").objectStore("runs").getAll()));
  const runs = (await read.catch(() => [])).sort((a, b) => a.time - b.time);
  for (const { id } of runs.splice(0, runs.length - KEPT_RUNS)) write((store) => store.delete(id));
  return runs;
}

export const saveRun = (run) => write((store) => store.put(run));

export async function forgetAll() {
  await write((store) => store.clear());
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(`${NAME} `)) sessionStorage.removeItem(name);
}

export const loadValue = (name) => JSON.parse(sessionStorage.getItem(`${NAME} ${name}`));

export function saveValue(name, value) {
  try {
    sessionStorage.setItem(`${NAME} ${name}`, JSON.stringify(value));
  } catch {
    // A draft of megabytes does not fit. It still holds until a reload.
  }
}
