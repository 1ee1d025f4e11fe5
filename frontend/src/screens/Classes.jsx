// All classes, one class, all photos, the checks, and the photos that need attention.
import { useState } from "preact/hooks";
import { AddPhotos } from "../AddPhotos.jsx";
import { ClassTile, NewClass, linkTo } from "../ClassTile.jsx";
import { Photos } from "../Photos.jsx";
import { isRunning } from "../Status.jsx";
import { Dialog, Empty, NameForm } from "../parts.jsx";
import { act } from "../store.js";
import { upload } from "../uploading.js";
import { noun, nouns, photos } from "../words.js";

function Tabs({ project, current }) {
  const tabs = {
    classes: [nouns(project), project.classes.length],
    photos: ["All photos", project.photos.images],
    checks: ["Checks", project.photos.checks],
    problems: ["Needs attention", project.problems],
  };
  return (
    <>
      <h1>{nouns(project)}</h1>
      <div class="tabs">
        {Object.entries(tabs).map(([key, [name, count]]) => (
          <a key={key} href={`#/${key}`} aria-current={key === current ? "page" : undefined}>
            {name} <span class="count">{count.toLocaleString("en")}</span>
          </a>
        ))}
      </div>
    </>
  );
}

const Search = ({ label, onText }) => (
  <input type="search" aria-label={label} placeholder={label} onInput={(event) => onText(event.target.value)} />
);

export function Classes({ project }) {
  const [search, setSearch] = useState("");
  const [onlyNeedy, setOnlyNeedy] = useState(false);
  const found = project.classes.filter(
    (entry) => entry.name.toLowerCase().includes(search.toLowerCase()) && (entry.needs_more || !onlyNeedy),
  );
  return (
    <>
      <Tabs project={project} current="classes" />
      <div class="row spread">
        <div class="row">
          <Search label="Search by name" onText={setSearch} />
          <label>
            <input type="checkbox" onChange={(event) => setOnlyNeedy(event.target.checked)} /> Only those that need more
            photos
          </label>
        </div>
        <NewClass project={project} />
      </div>
      <h2 class="unseen">{found.length} found</h2>
      <div class="tiles">
        {found.map((entry) => (
          <ClassTile key={entry.name} entry={entry} project={project} />
        ))}
      </div>
      {!found.length && (
        <Empty title="Nothing here">
          {project.classes.length
            ? "No name matches your search."
            : `Type a name above to add your first ${noun(project)}.`}
        </Empty>
      )}
    </>
  );
}

export function OneClass({ project, name }) {
  const [search, setSearch] = useState("");
  const [dialog, setDialog] = useState();
  const others = project.classes.map((entry) => entry.name).filter((own) => own !== name);
  const back = <a href="#/classes">← All {nouns(project).toLowerCase()}</a>;
  if (others.length === project.classes.length)
    return (
      <>
        {back}
        <h1>{name}</h1>
        <Empty title="It is no longer here">It has been renamed, merged or retired.</Empty>
      </>
    );
  const isNormal = name === project.normal;
  async function change(action, to) {
    setDialog();
    if (await act(`classes/${action}`, { name, to }))
      location.hash = to
        ? linkTo(others.find((own) => own.toLowerCase() === to.trim().toLowerCase()) ?? to.trim())
        : "#/classes";
  }
  return (
    <>
      {back}
      <div class="row spread">
        <h1>{name}</h1>
        <div class="row">
          <Search label="Search by file name" onText={setSearch} />
          <button class="button" onClick={() => setDialog("rename")}>
            Rename
          </button>
          <button class="button" disabled={isNormal || !others.length} onClick={() => setDialog("merge")}>
            Merge
          </button>
          <button class="button" disabled={isNormal} onClick={() => change("retire")}>
            Retire
          </button>
        </div>
      </div>
      <AddPhotos onFiles={(files) => upload(files, "images", name)}>Drop more photos of {name} here.</AddPhotos>
      <Photos
        query={{ place: "images", name, search }}
        actions={["label", "checks", "discard"]}
        empty={<Empty title="No photos">{search ? "No file name matches your search." : "Add some above."}</Empty>}
      />
      {dialog === "rename" && (
        <Dialog title={`Rename ${name}`} onClose={() => setDialog()}>
          <div class="dialog-body">
            <NameForm label="New name" button="Save" initial={name} onSubmit={(to) => change("rename", to)} autofocus />
          </div>
        </Dialog>
      )}
      {dialog === "merge" && (
        <Dialog title={`Merge ${name} into`} onClose={() => setDialog()}>
          <ul class="dialog-body options">
            {others
              .filter((own) => own !== project.normal)
              .map((own) => (
                <li key={own}>
                  <button class="choice" onClick={() => change("rename", own)}>
                    {own}
                  </button>
                </li>
              ))}
          </ul>
        </Dialog>
      )}
    </>
  );
}

export function AllPhotos({ project }) {
  const [search, setSearch] = useState("");
  return (
    <>
      <Tabs project={project} current="photos" />
      <Search label="Search by file name" onText={setSearch} />
      <Photos
        query={{ place: "images", search }}
        actions={["label", "checks", "discard"]}
        empty={
          <Empty title="No photos">
            {search ? "No file name matches your search." : "Add some on the Start screen."}
          </Empty>
        }
      />
    </>
  );
}

export function Checks({ project }) {
  const empty = (
    <Empty title="No checks yet">
      Open a {noun(project)}, select a few photos, and press “Use as checks”. Or drop folders above.
    </Empty>
  );
  return (
    <>
      <Tabs project={project} current="checks" />
      <AddPhotos camera={false} onFiles={(files) => upload(files, "checks")}>
        Checks are labelled photos that the model never learns, so they show how good each version is. Drop folders or a
        zip here, with one folder for each {noun(project)}.
      </AddPhotos>
      <Photos query={{ place: "checks" }} actions={["label", "images", "discard"]} empty={empty} />
    </>
  );
}

export function Problems({ project }) {
  return (
    <>
      <Tabs project={project} current="problems" />
      <div class="row">
        <button class="button" disabled={!project.in_use || isRunning(project)} onClick={() => act("review")}>
          Check the labels
        </button>
        <span class="faint">
          The model looks through your {photos(project.photos.images)} for wrong labels and near-duplicates.
        </span>
      </div>
      <Photos
        query={{ place: "problems" }}
        actions={["label", "discard"]}
        empty={
          <Empty title="Nothing needs attention">Damaged files, duplicates and doubtful labels appear here.</Empty>
        }
      />
    </>
  );
}
