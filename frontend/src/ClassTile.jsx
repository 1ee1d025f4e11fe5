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
      <h3><a href={linkTo(entry.name)}>{entry.name}</a> {entry.name === project.normal && <span class="count">no defect</span>}</h3>
      <div class="cover">
        {entry.cover.map((id) => <img key={id} src={pictureOf(id)} alt="" loading="lazy" />)}
        {!entry.cover.length && <span class="faint">Drop photos here</span>}
      </div>
      <p class="faint">
        {photos(entry.photos)}{entry.checks > 0 && `, ${counted(entry.checks, "check")}`} {entry.needs_more && <span class="wrong">Needs more photos</span>}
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
  // The photos that are already labelled may or may not show a new label, and only the user knows.
  const mustAsk = project.kind === "multi_label" && project.photos.images > 0;
  async function add(name, absent) {
    setAsked();
    return act("classes/add", { name, absent });
  }
  return (
    <>
      <NameForm label={`Name of a new ${word}`} button={`Add ${word}`} onSubmit={(name) => (mustAsk ? (setAsked(name), true) : add(name))} />
      {asked && (
        <Dialog title={`Add ${asked}`} onClose={() => setAsked()}>
          <div class="dialog-body">
            <p>Could any of the photos that you have already labelled show this?</p>
            <div class="row">
              <button class="button primary" onClick={() => add(asked, true)}>No, none of them</button>
              <button class="button" onClick={() => add(asked, false)}>Some may</button>
            </div>
          </div>
        </Dialog>
      )}
    </>
  );
}
