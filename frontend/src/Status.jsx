// What is going on: the job that runs, uploads, faults, and the notice of the last change.
import { useEffect, useState } from "preact/hooks";
import { act, address, store, undo, update } from "./store.js";
import { counted, duration, sentence } from "./words.js";

const NOTICE_MS = 10_000;
const STAGES = {
  starting: "Getting ready",
  opening: "Opening the photos",
  reading: "Looking at the photos",
  training: "Practising",
  fitting: "Finishing",
  forgetting: "Forgetting the removed photos",
  checking: "Checking the labels",
  exporting: "Preparing the export",
  saving: "Saving",
};
const FAILED = {
  learn: "Learning failed, and the version in use has not changed",
  review: "The check failed",
  export: "The export failed",
};

export const isRunning = (project) => project.job?.status === "running";
export const hasChanges = (project) => Object.values(project.changes).some(Boolean);

export function LearnButton({ project }) {
  const isIdle = isRunning(project) || store.upload || project.obstacle || !hasChanges(project);
  return (
    <button class="button primary" disabled={!!isIdle} onClick={() => act("learn")}>
      Learn
    </button>
  );
}

// What pressing Learn would do, or why it cannot be pressed.
export function pending({ obstacle, changes }) {
  const parts = [
    changes.new && counted(changes.new, "new photo"),
    changes.relabelled && counted(changes.relabelled, "changed label"),
    changes.removed && counted(changes.removed, "removed photo"),
    changes.classes && counted(changes.classes, "changed class", "changed classes"),
  ].filter(Boolean);
  return obstacle ?? (parts.length ? `Not learnt yet: ${parts.join(", ")}.` : "The model is up to date.");
}

function Progress({ text, done, total, children }) {
  return (
    <div class="banner busy">
      <span role="status">{text}…</span>
      {total ? <progress aria-label={text} value={done} max={total} /> : <progress key="unknown" aria-label={text} />}
      {children}
    </div>
  );
}

function Outcome({ job }) {
  const { kind, status, outcome } = job;
  if (status === "failed")
    return (
      <span role="alert">
        {FAILED[kind]}. {sentence(outcome)}
      </span>
    );
  if (status === "cancelled") return <span role="status">Cancelled. Nothing has changed.</span>;
  if (kind === "review")
    return (
      <span role="status">
        The labels have been checked. <a href="#/problems">See the result</a>
      </span>
    );
  if (kind === "export") {
    return (
      <span role="status">
        The export is ready.{" "}
        <a href={address("export", { name: outcome.version })} download>
          Download {outcome.version}
        </a>
      </span>
    );
  }
  return (
    <span role="status">
      Version {outcome.version} is ready and in use.{" "}
      {outcome.suspects > 0 && (
        <>
          {counted(outcome.suspects, "label")} may be wrong: <a href="#/problems">check the labels</a>.{" "}
        </>
      )}
      {!outcome.exact && (
        <>
          The removed photos still have some influence. To end it, <a href="#/versions">learn everything afresh</a>.
        </>
      )}
    </span>
  );
}

export function Banners({ project }) {
  const { job } = project;
  const { offline, upload, refused } = store;
  const [dismissed, setDismissed] = useState();
  return (
    <div class="banners">
      {[offline, project.problem].filter(Boolean).map((text) => (
        <p key={text} class="banner failed" role="alert">
          {sentence(text)}
        </p>
      ))}
      {upload && (
        <Progress text="Adding photos" {...upload}>
          <span>
            {upload.done} of {upload.total}
          </span>
        </Progress>
      )}
      {isRunning(project) && !offline && (
        <Progress text={STAGES[job.stage]} done={job.done} total={job.total}>
          {job.seconds_left != null && <span>About {duration(job.seconds_left)} left in this step</span>}
          <button class="button" onClick={() => act("cancel")}>
            Cancel
          </button>
        </Progress>
      )}
      {job && !isRunning(project) && job.id !== dismissed && (
        <div class={`banner ${job.status}`}>
          <Outcome job={job} />
          <button class="link" onClick={() => setDismissed(job.id)}>
            Dismiss
          </button>
        </div>
      )}
      {refused.length > 0 && (
        <div class="banner failed">
          <div role="alert">
            {counted(refused.length, "file")} could not be added:
            <ul tabIndex={0}>
              {refused.map(({ name, reason }, index) => (
                <li key={index}>
                  <b>{name}</b>: {reason}
                </li>
              ))}
            </ul>
          </div>
          <button class="link" onClick={() => update({ refused: [] })}>
            Dismiss
          </button>
        </div>
      )}
    </div>
  );
}

export function Notice() {
  const { notice } = store;
  useEffect(() => {
    const timer = setTimeout(() => update({ notice: null }), NOTICE_MS);
    return () => clearTimeout(timer);
  }, [notice]);
  return (
    <div class="notices" role="status">
      {notice && (
        <p class={`notice ${notice.isError ? "failed" : ""}`}>
          {sentence(notice.text)}{" "}
          {notice.edit && (
            <button class="link" onClick={() => undo(notice.edit)}>
              Undo this
            </button>
          )}
        </p>
      )}
    </div>
  );
}
