"use strict";

const element = (id) => document.getElementById(id);
const [chooser, token, photo, note, answers] = ["file", "token", "photo", "status", "answers"].map(element);
let latest = null;
let pending = null;

async function classify(file) {
  if (!file) return;
  latest = file;
  pending?.abort();
  pending = new AbortController();
  const { signal } = pending;
  URL.revokeObjectURL(photo.src);
  photo.src = URL.createObjectURL(file);
  answers.replaceChildren();
  element("novelty").hidden = true;
  note.textContent = "Working…";
  try {
    const response = await fetch("./?reject=false", { method: "POST", body: file, headers: authorisation(), signal });
    const reply = await response.json();
    token.setAttribute("aria-invalid", response.status === 401 && token.value !== "");
    if (response.ok) showAnswer(response.headers, reply);
    else if (response.status === 401) askForToken();
    else note.textContent = `The server refused this file: ${reply.error}`;
  } catch {
    if (!signal.aborted) note.textContent = "The server did not answer. Check that it is running, and try again.";
  }
}

// A header holds bytes, not characters, and the server compares the token's UTF-8.
function authorisation() {
  const bytes = new TextEncoder().encode(token.value.trim());
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

function askForToken() {
  element("login").hidden = false;
  note.textContent = token.value ? "That token is wrong. Check it and try again." : "This server needs its token.";
}

function showAnswer(headers, reply) {
  const best = reply[0].label;
  const unlike = headers.get("X-Unlike") === "true";
  const applying = reply.filter((entry) => entry.applies).map((entry) => entry.label);
  if ("applies" in reply[0]) note.textContent = applying.join(", ") || "No label applies.";
  else if ("anomaly" in reply[0]) note.textContent = `${best} (anomaly ${reply[0].anomaly.toFixed(2)})`;
  else note.textContent = unlike ? `Unlike every class. The nearest is ${best}.` : best;
  for (const { label, score } of reply) {
    const row = answers.insertRow();
    row.insertCell().textContent = label;
    row.insertCell().append(Object.assign(document.createElement("meter"), { value: score }));
    row.insertCell().textContent = `${(100 * score).toFixed(1)}%`;
  }
  if (headers.has("X-Novelty")) {
    const novelty = Number(headers.get("X-Novelty"));
    element("novelty").textContent =
      `Novelty ${novelty.toFixed(2)}: this photo is more unusual than ${(100 * novelty).toFixed(0)}% of the photos ` +
      "of known classes. Near 1, it probably shows something that the model has not learnt.";
    element("novelty").hidden = false;
  }
}

photo.onload = () => (photo.hidden = false);
photo.onerror = () => (photo.hidden = true); // the server reads formats that a browser does not
chooser.onchange = () => {
  classify(chooser.files[0]);
  chooser.value = ""; // or picking the same photo again would be no change
};
element("send").onclick = () => classify(latest);
token.onkeydown = (event) => {
  if (event.key === "Enter") classify(latest);
};
token.onchange = () => classify(latest);
document.onpaste = (event) => classify(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  classify(event.dataTransfer.files[0]);
};
