"use strict";

const [chooser, login, token, photo, note, answers] = ["file", "login", "token", "photo", "status", "answers"].map(
  (id) => document.getElementById(id),
);
let latest = null;

async function classify(file) {
  if (!file) return;
  latest = file;
  URL.revokeObjectURL(photo.src);
  photo.src = URL.createObjectURL(file);
  answers.replaceChildren();
  note.textContent = "Working…";
  try {
    const headers = token.value ? { Authorization: `Bearer ${token.value}` } : {};
    const response = await fetch("./?reject=false", { method: "POST", body: file, headers });
    const reply = await response.json();
    if (file === latest) show(response, reply);
  } catch (error) {
    note.textContent = `No answer: ${error.message}`;
  }
}

function show(response, reply) {
  if (!response.ok) {
    if (response.status === 401) login.hidden = false;
    note.textContent = response.status === 401 ? "This server needs its token." : reply.error;
    return;
  }
  const novelty = response.headers.get("X-Novelty");
  const verdict = response.headers.get("X-Unlike") === "true" ? "Unlike every class. The nearest:" : reply[0].label;
  note.textContent = novelty === null ? verdict : `${verdict} (novelty ${Number(novelty).toFixed(2)})`;
  answers.replaceChildren();
  for (const { label, score } of reply) {
    const row = answers.insertRow();
    row.insertCell().textContent = label;
    row.insertCell().append(Object.assign(document.createElement("meter"), { value: score }));
    row.insertCell().textContent = `${(100 * score).toFixed(1)}%`;
  }
}

photo.onload = () => (photo.hidden = false);
photo.onerror = () => (photo.hidden = true); // the server reads formats that a browser does not
chooser.onchange = () => classify(chooser.files[0]);
token.onchange = () => classify(latest);
document.onpaste = (event) => classify(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  classify(event.dataTransfer.files[0]);
};
