// The frame of the studio: navigation, the header, and the screen that the address names.
import { render } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import "../../nhlora_hf/review/cards.css";
import "./studio.css";
import { Banners, LearnButton, Notice, pending } from "./Status.jsx";
import { Waiting } from "./parts.jsx";
import { Bin } from "./screens/Bin.jsx";
import { AllPhotos, Checks, Classes, OneClass, Problems } from "./screens/Classes.jsx";
import { Inbox } from "./screens/Inbox.jsx";
import { Start } from "./screens/Start.jsx";
import { Versions } from "./screens/Versions.jsx";
import { undo, useStore } from "./store.js";
import { nouns } from "./words.js";

// Each screen, with the entry of the navigation that it belongs to.
const SCREENS = {
  start: [Start, "start"],
  inbox: [Inbox, "inbox"],
  classes: [Classes, "classes"],
  class: [OneClass, "classes"],
  photos: [AllPhotos, "classes"],
  checks: [Checks, "classes"],
  problems: [Problems, "classes"],
  versions: [Versions, "versions"],
  bin: [Bin, "bin"],
};
const ICONS = {
  start: "M12 5v14M5 12h14",
  inbox: "M4 13l2.5-8h11l2.5 8v6H4zM4 13h5l1 2.5h4l1-2.5h5",
  classes: "M4 4h7v7H4zM13 4h7v7h-7zM4 13h7v7H4zM13 13h7v7h-7z",
  versions: "M12 4a8 8 0 1 0 0 16a8 8 0 0 0 0-16M12 8v4l3 2",
  bin: "M5 7h14M9 7V4h6v3M7 7l1 13h8l1-13",
};

function Navigation({ project, current }) {
  const names = { start: "Start", inbox: "Inbox", classes: nouns(project), versions: "Versions", bin: "Bin" };
  return (
    <nav aria-label="Screens">
      <p class="brand">
        <img src="icon.svg" alt="" /> nhlora studio
      </p>
      {Object.entries(names).map(([key, name]) => (
        <a key={key} href={`#/${key}`} aria-current={key === current ? "page" : undefined}>
          <svg viewBox="0 0 24 24" aria-hidden="true">
            <path d={ICONS[key]} />
          </svg>
          {name}{" "}
          {key === "inbox" && project.photos.inbox > 0 && (
            <span class="count">{project.photos.inbox.toLocaleString("en")}</span>
          )}
        </a>
      ))}
    </nav>
  );
}

function App() {
  const { project, offline, edits } = useStore();
  const [hash, setHash] = useState(location.hash);
  const main = useRef();
  useEffect(() => {
    addEventListener("hashchange", () => {
      setHash(location.hash);
      main.current?.focus();
      scrollTo(0, 0);
    });
    addEventListener("keydown", (event) => {
      const isTyping = event.target.matches("input:not([type=checkbox])");
      if ((event.ctrlKey || event.metaKey) && event.key === "z" && !isTyping) undo();
    });
    // A drop beside a drop zone would make the browser leave the page for the file.
    for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
  }, []);
  if (!project)
    return (
      <main>
        <Waiting error={offline} />
      </main>
    );
  document.title = `${project.name} – nhlora studio`;
  const [path, query] = hash.slice(2).split("?");
  const [Screen, entry] = Object.hasOwn(SCREENS, path) ? SCREENS[path] : SCREENS.start;
  return (
    <div class="app">
      <Navigation project={project} current={entry} />
      <header>
        <div class="bar">
          <p class="project">
            <b>{project.name}</b>{" "}
            <span class="count">{project.in_use ? `${project.in_use} in use` : "no model yet"}</span>
          </p>
          <p class="faint pending">{pending(project)}</p>
          <button class="button" disabled={!edits.length} onClick={() => undo()}>
            Undo
          </button>
          <LearnButton project={project} />
        </div>
        <Banners project={project} />
      </header>
      <main ref={main} tabIndex={-1}>
        <Screen key={hash} project={project} name={new URLSearchParams(query).get("name")} />
        <Notice />
      </main>
    </div>
  );
}

render(<App />, document.body);
