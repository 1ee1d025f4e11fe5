// From an empty project to a first answer.
import { useState } from "preact/hooks";
import { AddPhotos, ChooseFiles, DropZone, UseCamera } from "../AddPhotos.jsx";
import { ClassTile, NewClass } from "../ClassTile.jsx";
import { LearnButton, pending } from "../Status.jsx";
import { Answer, Waiting } from "../parts.jsx";
import { act, address, request } from "../store.js";
import { upload } from "../uploading.js";
import { noun, nouns } from "../words.js";

const MAX_TILES = 12;
const KINDS = {
  single: ["Sort into classes", "Each photo shows one thing, such as a product or a species."],
  multi_label: ["Several labels on a photo", "A photo can show several things at once, or none."],
  normal: ["Find defects", "Start with good samples only, and name defects as they turn up."],
};

export function Start({ project }) {
  const further = project.classes.length - MAX_TILES;
  return (
    <>
      <h1>Teach your model</h1>
      {project.can_choose_kind && (
        <fieldset class="kinds">
          <legend>What should it do?</legend>
          {Object.entries(KINDS).map(([kind, [title, text]]) => (
            <label key={kind}>
              <input
                type="radio"
                name="kind"
                defaultChecked={kind === project.kind}
                onChange={() => act("kind", { kind })}
              />
              <span>
                <b>{title}</b> <span class="faint">{text}</span>
              </span>
            </label>
          ))}
        </fieldset>
      )}
      <div class="steps">
        <section class="panel">
          <h2>
            <span class="step">1</span> Add examples
          </h2>
          <p class="faint">
            {project.kind === "normal"
              ? "Add photos without defects. A hundred or more work best."
              : `Name each ${noun(project)}, and add ten or more photos of it.`}
          </p>
          <NewClass project={project} />
          <div class="tiles">
            {project.classes.slice(0, MAX_TILES).map((entry) => (
              <ClassTile key={entry.name} entry={entry} project={project} />
            ))}
          </div>
          {further > 0 && (
            <p>
              The other {further} are under <a href="#/classes">{nouns(project)}</a>.
            </p>
          )}
          <AddPhotos camera={false} onFiles={(files) => upload(files, "images")}>
            {project.kind === "multi_label"
              ? "Drop photos with several labels here, and label them in the inbox."
              : "Already sorted? Drop folders or a zip here. Each folder becomes a class, and loose photos go to the inbox."}
          </AddPhotos>
        </section>
        <div>
          <section class="panel">
            <h2>
              <span class="step">2</span> Learn
            </h2>
            <p class="faint">{pending(project)}</p>
            <LearnButton project={project} />
          </section>
          <section class="panel">
            <h2>
              <span class="step">3</span> Try it
            </h2>
            {project.in_use ? (
              <Try project={project} />
            ) : (
              <p class="faint">Once it has learnt, you can try a photo here.</p>
            )}
          </section>
        </div>
      </div>
    </>
  );
}

function Try({ project }) {
  const [trial, setTrial] = useState();
  async function ask([{ file, name }]) {
    setTrial({ file, name });
    const outcome = await request(address("try"), file).then(
      (answer) => ({ answer }),
      (error) => ({ error: error.message }),
    );
    setTrial((now) => (now.file === file ? { ...now, ...outcome } : now));
  }
  return (
    <DropZone class="try" onFiles={ask} role="group" aria-label="Try a photo">
      <p class="faint">{trial?.name ?? "Drop a photo that the model has not seen. It is not kept."}</p>
      <div class="row">
        <ChooseFiles onFiles={ask} single>
          Choose a photo
        </ChooseFiles>
        <UseCamera onFiles={ask} single />
      </div>
      {trial &&
        (trial.answer ? (
          <Answer answer={trial.answer} project={project} />
        ) : (
          <Waiting error={trial.error}>Asking the model…</Waiting>
        ))}
    </DropZone>
  );
}
