// Small parts that several screens use.
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { address } from "./store.js";
import { percent, sentence } from "./words.js";

export const pictureOf = (id, size) => address(`picture/${id}`, { size });

export function Dialog({ title, onClose, wide, children }) {
  const dialog = useRef();
  const heading = useId();
  useLayoutEffect(() => {
    const opener = document.activeElement;
    const element = dialog.current;
    element.showModal();
    return () => {
      element.close();
      opener?.focus();
    };
  }, []);
  return (
    <dialog
      ref={dialog}
      class={wide ? "" : "narrow"}
      aria-labelledby={heading}
      onCancel={onClose}
      onKeyDown={(event) => event.stopPropagation()}
    >
      <div class="dialog-head">
        <h2 id={heading}>{title}</h2>
        <button class="button" onClick={onClose}>
          Close
        </button>
      </div>
      {children}
    </dialog>
  );
}

export function Empty({ title, children }) {
  return (
    <div class="empty">
      <h2>{title}</h2>
      <p>{children}</p>
    </div>
  );
}

export function Waiting({ error, children = "Loading…" }) {
  return error ? (
    <p class="note" role="alert">
      {sentence(error)}
    </p>
  ) : (
    <p class="faint waiting" role="status">
      {children}
    </p>
  );
}

// A one-line form. `onSubmit` gets the text, and returns whether to clear it.
export function NameForm({ label, button, onSubmit, onText, initial = "", autofocus }) {
  const [text, setText] = useState(initial);
  async function submit(event) {
    event.preventDefault();
    const given = event.target.elements.text.value;
    if (await onSubmit(given)) setText((now) => (now === given ? "" : now));
  }
  function type(event) {
    setText(event.target.value);
    onText?.(event.target.value);
  }
  return (
    <form class="name-form" onSubmit={submit}>
      <input
        name="text"
        aria-label={label}
        placeholder={label}
        value={text}
        onInput={type}
        required
        autocomplete="off"
        autofocus={autofocus}
      />
      <button class="button">{button}</button>
    </form>
  );
}

export function Scores({ top }) {
  return top.map(([name, score]) => (
    <p key={name} class="choice" style={{ "--score": percent(score) }}>
      <span>{name}</span> <span>{percent(score)}</span>
    </p>
  ));
}

// What the model says of one photo, from /api/look or /api/try.
export function Answer({ answer, project }) {
  const unknown = project.kind === "normal" ? "Unknown defect" : `Closest: ${answer.top[0][0]}`;
  const labels = answer.labels && (answer.labels.map(([name]) => name).join(", ") || "No label applies");
  return (
    <div class="answer">
      <p class="verdict" role="status">
        {labels ?? answer.label ?? unknown}
      </p>
      {project.kind === "single" && !answer.label && (
        <p class="wrong">The photo is unlike those that the model has learnt.</p>
      )}
      {answer.anomaly != null && (
        <p class="faint">It looks more unusual than {percent(answer.anomaly)} of good photos.</p>
      )}
      {(answer.top.length > 1 || answer.labels) && <Scores top={answer.top} />}
      <figure>
        <img src={answer.heat} alt="Heat map" />
        <figcaption class="faint">
          {project.kind === "normal"
            ? "Warm colours mark what is unusual."
            : "Warm colours mark what led to this answer."}
        </figcaption>
      </figure>
    </div>
  );
}
