"use strict";
const { columns, rows, groups, key } = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const cards = all(".card"), nameInputs = all(".name"), classes = document.getElementById("classes");
const groupOf = new Map(groups.flatMap((members, group) => members.map((row) => [row, group])));
const knownNames = new Set([...classes.options].map((option) => option.value));

// By row, and by group. They outlast a reload, unless the browser refuses to store anything for a local file.
let edits = { labels: {}, skipped: {}, names: {} };
try { edits = JSON.parse(localStorage.getItem(key)) ?? edits; } catch {}

const inherited = (row) => edits.names[groupOf.get(row)]?.trim() || rows[row][1];
const labelOf = (row) => (edits.skipped[row] ? "" : edits.labels[row]?.trim() || inherited(row));

function show() {
  for (const card of cards) {
    const row = Number(card.dataset.row), input = card.querySelector(".label"), typed = edits.labels[row] ?? "";
    if (input.value !== typed) input.value = typed;
    input.placeholder = inherited(row) || "label";
    input.disabled = card.querySelector(".skip input").checked = Boolean(edits.skipped[row]);
    card.classList.toggle("skipped", input.disabled);
    card.classList.toggle("changed", labelOf(row) !== rows[row][1]);
  }
  const labels = rows.map((_, row) => labelOf(row)), count = (test) => labels.filter(test).length.toLocaleString("en");
  const changed = count((label, row) => label !== rows[row][1]);
  document.getElementById("status").textContent = `${count(Boolean)} labelled, ${changed} changed`;
}

function edit(kind, place, value) {
  edits[kind][place] = value;
  try { localStorage.setItem(key, JSON.stringify(edits)); } catch {}
  show();
}

// A new name is offered in every other box, so that it is spelt alike.
function offer(name) {
  if (name && !knownNames.has(name)) classes.append(new Option("", name));
  knownNames.add(name);
}

for (const card of cards) {
  const row = Number(card.dataset.row), picture = card.querySelector(".picture");
  picture.onclick = () => picture.setAttribute("aria-pressed", picture.getAttribute("aria-pressed") !== "true");
  card.querySelector(".label").oninput = (event) => edit("labels", row, event.target.value);
  card.querySelector(".skip input").onchange = (event) => edit("skipped", row, event.target.checked);
  for (const choice of card.querySelectorAll(".choice")) {
    choice.onclick = () => { edits.skipped[row] = false; edit("labels", row, choice.value); };
  }
}
nameInputs.forEach((input, group) => {
  input.value = edits.names[group] ?? "";
  input.oninput = () => edit("names", group, input.value);
});
for (const input of all(".name, .label")) input.onchange = () => offer(input.value.trim());
document.getElementById("heat").onchange = (event) => {
  for (const picture of all(".picture")) picture.setAttribute("aria-pressed", event.target.checked);
};

// As `as_cell` in sheet.py: a mark without width keeps a spreadsheet from running the cell.
const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@])/, "\ufeff").replaceAll('"', '""')}"`;
document.getElementById("download").onclick = () => {
  const lines = rows.map(([file, , suggestion], row) => [file, labelOf(row), suggestion].map(cell));
  const text = [columns, ...lines].map((line) => `${line.join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
};
show();
