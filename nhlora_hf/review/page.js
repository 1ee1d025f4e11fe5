const { columns, rows, groups, key } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const cards = all(".card");
const nameInputs = all(".name");
const groupOf = new Map(groups.flatMap((members, group) => members.map((row) => [row, group])));
const offered = new Set([...byId("classes").options].map((option) => option.value));

// Edits by place: "label 7" and "skip 7" for a row, "name 2" for a group. Each is an item of its own in localStorage,
// so a tab writes only what it changes and never erases another tab's work.
const edits = new Map();
const prefix = `${key} `;
const steps = []; // for Undo: what each of this tab's changes replaced and wrote
let isSaving = true;
let isDownloaded = true;

function load() {
  if (!isSaving) return;
  try {
    const stored = Object.entries(localStorage).filter(([item]) => item.startsWith(prefix));
    edits.clear();
    for (const [item, value] of stored) edits.set(item.slice(prefix.length), value);
  } catch {
    isSaving = false;
  }
}

function write(place, value) {
  edits.set(place, value);
  isDownloaded = false;
  try {
    if (value) localStorage.setItem(prefix + place, value);
    else localStorage.removeItem(prefix + place);
  } catch {
    isSaving = false;
  }
}

const read = (place) => edits.get(place) ?? "";
const ownLabel = (row) => read(`label ${row}`).trim();
const isSkipped = (row) => Boolean(read(`skip ${row}`));
const inherited = (row) => (groupOf.has(row) && read(`name ${groupOf.get(row)}`).trim()) || rows[row][1];
const labelOf = (row) => (isSkipped(row) ? "" : ownLabel(row) || inherited(row));
const isOverridden = (row) => !isSkipped(row) && labelOf(row) !== inherited(row);

// What is typed into one box without leaving it is one step.
let typingIn = null;
function edit(changes, input = null) {
  const before = Object.fromEntries(Object.keys(changes).map((place) => [place, read(place)]));
  if (input && input === typingIn) steps.at(-1).after = changes;
  else steps.push({ before, after: changes });
  typingIn = input;
  for (const [place, value] of Object.entries(changes)) write(place, value);
  show();
}

function undo() {
  const { before = {}, after } = steps.pop() ?? {};
  typingIn = null;
  load();
  for (const [place, value] of Object.entries(before)) {
    if (read(place) === after[place]) write(place, value); // otherwise another tab has changed it since
  }
  show();
}

function setValue(input, value) {
  if (input.value !== value) input.value = value;
}

function showCard(card) {
  const row = Number(card.dataset.row);
  const input = card.querySelector(".label");
  setValue(input, read(`label ${row}`));
  input.placeholder = inherited(row) || "label";
  input.disabled = isSkipped(row);
  card.querySelector(".skip input").checked = isSkipped(row);
  card.classList.toggle("skipped", isSkipped(row));
  card.classList.toggle("changed", labelOf(row) !== rows[row][1]);
  card.classList.toggle("overridden", isOverridden(row));
  for (const choice of all(".choice", card)) {
    choice.setAttribute("aria-pressed", !isSkipped(row) && choice.value === ownLabel(row));
  }
  card.querySelector(".own").hidden = !isOverridden(row);
  card.querySelector(".own span").textContent = groupOf.has(row) ? "Overrides the group" : "Labelled by you";
}

function show() {
  cards.forEach(showCard);
  nameInputs.forEach((input, group) => {
    const count = groups[group].filter(isOverridden).length;
    setValue(input, read(`name ${group}`));
    input.nextElementSibling.textContent = count ? `${count} with a label of ${count > 1 ? "their" : "its"} own` : "";
  });
  const labels = rows.map((_, row) => labelOf(row));
  const count = (test) => labels.filter(test).length.toLocaleString("en");
  byId("status").textContent = `${count(Boolean)} labelled, ${count((label, row) => label !== rows[row][1])} changed`;
  byId("undo").disabled = !steps.length;
  byId("unsaved").hidden = isSaving;
}

// A new name is offered in every other box, so that it is spelt alike.
function offerNames() {
  for (const [place, value] of edits) {
    const name = value.trim();
    if (place.startsWith("skip") || !name || offered.has(name)) continue;
    byId("classes").append(new Option("", name));
    offered.add(name);
  }
}

function refresh() {
  load();
  show();
}

function enlarge(card) {
  for (const kind of [".photo", ".heat"]) byId("large").querySelector(kind).src = card.querySelector(kind).src;
  byId("large-name").textContent = card.querySelector(".file").textContent;
  byId("large").showModal();
}

function pressKey(card, event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const pressed = event.key.toLowerCase();
  if (event.key.startsWith("Arrow")) neighbour(cards, card, event.key)?.querySelector(".picture").focus();
  else if (/^[1-4]$/.test(pressed)) all(".choice", card)[pressed - 1]?.click();
  else if (pressed === "l") card.querySelector(".label").focus();
  else if (pressed === "x") card.querySelector(".skip input").click();
  else if (["delete", "backspace"].includes(pressed)) card.querySelector(".reset").click();
  else return;
  event.preventDefault();
}

for (const card of cards) {
  const row = Number(card.dataset.row);
  const picture = card.querySelector(".picture");
  const input = card.querySelector(".label");
  const setLabel = (label) => edit({ [`label ${row}`]: label, [`skip ${row}`]: "" });
  if (!card.previousElementSibling) makeTabStop(card);
  card.addEventListener("focusin", () => makeTabStop(card));
  card.onkeydown = (event) => {
    if (event.target !== input) pressKey(card, event);
    else if (["Enter", "Escape"].includes(event.key) && !event.isComposing) {
      event.preventDefault();
      picture.focus();
    }
  };
  picture.onclick = () => enlarge(card);
  input.oninput = () => edit({ [`label ${row}`]: input.value }, input);
  card.querySelector(".skip input").onchange = (event) => edit({ [`skip ${row}`]: event.target.checked ? "yes" : "" });
  card.querySelector(".reset").onclick = () => {
    setLabel("");
    picture.focus();
  };
  for (const choice of all(".choice", card)) {
    choice.onclick = () => setLabel(choice.getAttribute("aria-pressed") === "true" ? "" : choice.value);
  }
}
nameInputs.forEach((input, group) => {
  input.oninput = () => edit({ [`name ${group}`]: input.value }, input);
});
for (const input of all(".name, .label")) {
  input.onfocus = () => {
    typingIn = null;
    offerNames();
  };
}
byId("heat").onchange = (event) => document.body.classList.toggle("heated", event.target.checked);
byId("undo").onclick = undo;
byId("large").onclick = (event) => event.target === byId("large") && byId("large").close();
addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey) || event.key !== "z" || event.target.matches(".name, .label")) return;
  event.preventDefault();
  undo();
});
// Some browsers send no storage event between local files, so a tab also reads the edits when it comes to the front.
for (const kind of ["storage", "focus", "pageshow"]) addEventListener(kind, refresh);
addEventListener("beforeunload", (event) => !isSaving && !isDownloaded && event.preventDefault());

// As `as_cell` in sheet.py: a mark without width keeps a spreadsheet from running the cell.
const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@])/, "\ufeff").replaceAll('"', '""')}"`;
byId("download").onclick = () => {
  refresh();
  const lines = rows.map(([file, , suggestion], row) => [file, labelOf(row), suggestion].map(cell));
  const text = [columns, ...lines].map((line) => `${line.join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
  isDownloaded = true;
};
refresh();
