// The versions of the model: how good each is, how two differ, and how to take one away.
import { useState } from "preact/hooks";
import { Enlarged, PhotoCard } from "../PhotoCard.jsx";
import { isRunning } from "../Status.jsx";
import { Dialog, Empty, Waiting } from "../parts.jsx";
import { act, address, useAnswer } from "../store.js";
import { counted, date, listed, percent, photos, quoted } from "../words.js";

export function Versions({ project }) {
  const { answer: versions, error } = useAnswer(address("versions"));
  const [sharing, setSharing] = useState();
  const isBusy = isRunning(project);
  return (
    <>
      <div class="row spread">
        <h1>Versions</h1>
        {project.in_use && (
          <button class="button" disabled={isBusy} onClick={() => act("learn", { afresh: true })}>
            Learn everything afresh
          </button>
        )}
      </div>
      {!versions && <Waiting error={error} />}
      {versions?.length === 0 && (
        <Empty title="No version yet">
          Each time you press Learn, a new version appears here. The older ones are kept.
        </Empty>
      )}
      {versions?.length > 0 && !project.photos.checks && (
        <p class="note">
          Add <a href="#/checks">checks</a> to see how accurate each version is.
        </p>
      )}
      {project.missing > 0 && (
        <p class="note">
          The model has learnt {photos(project.missing)} that this project does not hold. Learning afresh leaves them
          out.
        </p>
      )}
      <ul class="versions">
        {versions?.map((version) => {
          const { name } = version;
          return (
            <li key={name} class={`panel ${name === project.in_use ? "in-use" : ""}`} aria-label={name}>
              <div>
                <h2>
                  {name} {name === project.in_use && <span class="count">in use</span>}
                </h2>
                <p class="faint">{date(version.time)}</p>
                {version.changes.map((line, index) => (
                  <p key={index}>{line}</p>
                ))}
              </div>
              <Accuracy {...version} />
              <div class="row">
                {name !== project.in_use && (
                  <button class="button primary" onClick={() => act("versions/use", { name })}>
                    Use this version
                  </button>
                )}
                {version.can_take_back && (
                  <button
                    class="button"
                    disabled={isBusy}
                    title="Move the photos that it added to the inbox, and make a version without them"
                    onClick={() => act("versions/take_back", { name })}
                  >
                    Take its photos back
                  </button>
                )}
                <button class="button" disabled={isBusy} onClick={() => act("versions/export", { name })}>
                  Export
                </button>
                <button class="button" onClick={() => setSharing(name)}>
                  Serve or publish
                </button>
              </div>
            </li>
          );
        })}
      </ul>
      {versions?.length > 1 && <Comparison key={versions.length} names={versions.map(({ name }) => name)} />}
      {sharing && (
        <Sharing folder={quoted(`${project.root}/versions/${sharing}`)} name={sharing} onClose={() => setSharing()} />
      )}
    </>
  );
}

function Accuracy({ checked, right, waiting }) {
  if (waiting) return <p class="accuracy faint">Checking {photos(waiting)}…</p>;
  if (!checked) return <p class="accuracy faint">Not checked</p>;
  return (
    <p class="accuracy">
      <b>{percent(right / checked)}</b>{" "}
      <span class="faint">
        {right} of {counted(checked, "check")} right
      </span>
    </p>
  );
}

function Comparison({ names }) {
  const [pair, setPair] = useState({ first: names[1], second: names[0] });
  const { answer, error } = useAnswer(address("compare", pair));
  const [enlarged, setEnlarged] = useState();
  const choice = (side, label) => (
    <select
      aria-label={label}
      value={pair[side]}
      onChange={(event) => setPair({ ...pair, [side]: event.target.value })}
    >
      {names.map((name) => (
        <option key={name} value={name}>
          {name}
        </option>
      ))}
    </select>
  );
  return (
    <section class="panel comparison">
      <div class="row">
        <h2>Compare</h2> {choice("first", "First version")} with {choice("second", "Second version")}
      </div>
      {!answer && <Waiting error={error} />}
      {answer?.added.length > 0 && (
        <p>
          Only {pair.second} knows {listed(answer.added)}.
        </p>
      )}
      {answer?.removed.length > 0 && (
        <p>
          Only {pair.first} knows {listed(answer.removed)}.
        </p>
      )}
      {answer && (
        <p>
          The answer changed on {answer.changed.length} of {counted(answer.compared, "check")}.
        </p>
      )}
      <div class="cards">
        {answer?.changed.map((card) => (
          <PhotoCard key={card.id} card={card} isTabStop onEnlarge={() => setEnlarged(card)}>
            {["first", "second"].map((side) => (
              <p key={side} class={card[side].right ? "right" : "wrong"}>
                {pair[side]}: {listed(card[side].said)} ({card[side].right ? "right" : "wrong"})
              </p>
            ))}
          </PhotoCard>
        ))}
      </div>
      {enlarged && <Enlarged card={enlarged} onClose={() => setEnlarged()} />}
    </section>
  );
}

function Sharing({ name, folder, onClose }) {
  return (
    <Dialog title={`Serve or publish ${name}`} onClose={onClose}>
      <div class="dialog-body">
        <p>A version is an ordinary folder, and holds no photos. Run these commands in a terminal.</p>
        <h3>Answer other programs over HTTP</h3>
        <pre>nhlora serve {folder}</pre>
        <h3>Label a folder of photos</h3>
        <pre>nhlora predict {folder} FOLDER</pre>
        <h3>Publish it on the Hugging Face Hub</h3>
        <pre>nhlora push {folder} YOUR-NAME/MODEL-NAME</pre>
      </div>
    </Dialog>
  );
}
