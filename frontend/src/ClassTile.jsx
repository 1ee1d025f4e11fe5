// A class with a few of its photos, on which more can be dropped, and the form that adds a class.
import { useState } from "preact/hooks";
import { ChooseFiles, DropZone, UseCamera } from "./AddPhotos.jsx";
import { Dialog, NameForm, pictureOf } from "./parts.jsx";
import { act } from "./store.js";
import { upload } from "./uploading.js";
import { counted, noun, photos } from "./words.js";

export const linkTo = (name) => `#/class?${new URLSearchParams({ name })}`;

export function ClassTile({ entry, project }) {
  const add = (files) => upload(files, "images", entry.name);
  return (
    <DropZone class="tile" onFiles={add} role="group" aria-label={entry.name}>
      <h3>
        <a href={linkTo(entry.name)}>{entry.name}</a>{" "}
        {entry.name === project.normal && <span class="count">no defect</span>}
      </h3>
      <div class="cover">
        {entry.cover.map((id) => (
          <img key={id} src={pictureOf(id)} alt="" loading="lazy" />
        ))}
        {!entry.cover.length && <span class="faint">Drop photos here</span>}
      </div>
      <p class="faint">
        {photos(entry.photos)}
        {entry.checks > 0 && `, ${counted(entry.checks, "check")}`}{" "}
        {entry.needs_more && <span class="wrong">Needs more photos</span>}
      </p>
      <div class="row">
        <ChooseFiles onFiles={add}>Add photos</ChooseFiles>
        <UseCamera onFiles={add} />
      </div>
    </DropZone>
  );
}

export function NewClass({ project }) {
  const [asked, setAsked] = useState();
  const word = project.kind === "normal" ? "defect" : noun(project);
  function add(name) {
    if (!mustAsk(project, name)) return act("classes/add", { name });
    setAsked(name);
    return true;
  }
  return (
    <>
      <NameForm label={`Name of a new ${word}`} button={`Add ${word}`} onSubmit={add} />
      {asked && <NewLabelDialog name={asked} onClose={() => setAsked()} />}
    </>
  );
}

// The photos that are already labelled may or may not show a new label, and only the user knows.
export function mustAsk({ kind, photos, classes }, name) {
  return (
    kind === "multi_label" &&
    photos.images > 0 &&
    !classes.some((own) => own.name.toLowerCase() === name.trim().toLowerCase())
  );
}

export function NewLabelDialog({ name, onAdded, onClose }) {
  async function add(absent) {
    onClose();
    if (await act("classes/add", { name, absent })) onAdded?.();
  }
  return (
    <Dialog title={`Add ${name}`} onClose={onClose}>
      <div class="dialog-body">
        <p>Could any other photo that you have already labelled show this?</p>
        <div class="row">
          <button class="button primary" onClick={() => add(true)}>
            No, none of them
          </button>
          <button class="button" onClick={() => add(false)}>
            Some may
          </button>
        </div>
      </div>
    </Dialog>
  );
}
