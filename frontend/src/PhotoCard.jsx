// One photo in a grid, the same photo enlarged, and the dialog that labels photos.
import { useEffect, useState } from "preact/hooks";
import { NewLabelDialog, mustAsk } from "./ClassTile.jsx";
import { Answer, Dialog, NameForm, Waiting, pictureOf } from "./parts.jsx";
import { address, request, store } from "./store.js";
import { listed, noun, percent, photos } from "./words.js";

// The grid's keys do all that the small controls do, so Tab passes them by.
export function PhotoCard({ card, isSelected, isTabStop, onSelect, onEnlarge, onChoose, children }) {
  const isMultiLabel = store.project.kind === "multi_label";
  return (
    <div class={`card ${isSelected ? "changed" : ""}`} data-id={card.id}>
      <button
        class="picture"
        tabIndex={isTabStop ? 0 : -1}
        aria-label={`${card.name}${isSelected ? ", selected" : ""}`}
        onClick={onEnlarge}
      >
        {card.problem ? (
          <span class="faint">Cannot be opened</span>
        ) : (
          <img src={pictureOf(card.id)} alt="" loading="lazy" />
        )}
      </button>
      {onSelect && (
        <input
          type="checkbox"
          tabIndex={-1}
          aria-label={`Select ${card.name}`}
          checked={isSelected}
          onClick={onSelect}
        />
      )}
      <p class="file faint" title={card.name}>
        {card.name}
      </p>
      {card.problem && <p class="wrong">{card.problem}</p>}
      {card.labels && (
        <p>
          <b>{listed(card.labels)}</b>
          {card.area === "checks" && " (check)"}
        </p>
      )}
      {card.from && <p class="faint">From {card.from}</p>}
      {card.looks_like && <p class="wrong">Looks like {card.looks_like}</p>}
      {card.anomaly != null && <p class="faint">Unusual: {percent(card.anomaly)}</p>}
      {card.top?.map(([name, score]) => {
        const isSuggested = card.suggestion?.includes(name);
        return (
          <button
            key={name}
            class={`choice ${isSuggested ? "suggested" : ""}`}
            tabIndex={-1}
            style={{ "--score": percent(score) }}
            onClick={() => onChoose(name)}
          >
            <span>{name}</span> {(card.top.length > 1 || isMultiLabel) && <span>{percent(score)}</span>}
          </button>
        );
      })}
      {children}
    </div>
  );
}

export function Enlarged({ card, onClose }) {
  const { project } = store;
  const [look, setLook] = useState({});
  const canAsk = project.in_use && !card.problem;
  useEffect(() => {
    if (canAsk)
      request(address(`look/${card.id}`)).then(
        (answer) => setLook({ answer }),
        (error) => setLook({ error: error.message }),
      );
  }, [card.id]);
  return (
    <Dialog title={card.name} onClose={onClose} wide>
      <div class={`pair ${canAsk ? "" : "alone"}`} tabIndex={0} role="group" aria-label="The photo, enlarged">
        {card.problem ? <Waiting error={card.problem} /> : <img src={pictureOf(card.id, "large")} alt={card.name} />}
        {canAsk &&
          (look.answer ? (
            <Answer answer={look.answer} project={project} />
          ) : (
            <Waiting error={look.error}>Asking the model…</Waiting>
          ))}
      </div>
    </Dialog>
  );
}

// `onLabel` gets an action of /api/photos and its labels.
export function LabelDialog({ count, onLabel, onClose }) {
  const { project } = store;
  const [text, setText] = useState("");
  const [asked, setAsked] = useState();
  const isMultiLabel = project.kind === "multi_label";
  const names = project.classes
    .map(({ name }) => name)
    .filter((name) => name.toLowerCase().includes(text.trim().toLowerCase()));
  const give = (name) => (mustAsk(project, name) ? setAsked(name) : onLabel(isMultiLabel ? "mark" : "label", [name]));
  if (asked) return <NewLabelDialog name={asked} onAdded={() => onLabel("mark", [asked])} onClose={onClose} />;
  return (
    <Dialog title={`Label ${photos(count)}`} onClose={onClose}>
      <div class="dialog-body">
        <NameForm
          label={`Find a ${noun(project)}, or name a new one`}
          button="Apply"
          onSubmit={give}
          onText={setText}
          autofocus
        />
        <ul class="options">
          {names.map((name) => (
            <li key={name}>
              <button class="choice" onClick={() => give(name)}>
                {name}
              </button>
              {isMultiLabel && (
                <button class="button" aria-label={`Remove ${name}`} onClick={() => onLabel("unmark", [name])}>
                  Remove
                </button>
              )}
            </li>
          ))}
        </ul>
        {isMultiLabel && names.length > 0 && (
          <button class="button" onClick={() => onLabel("label", [])}>
            No label applies
          </button>
        )}
      </div>
    </Dialog>
  );
}
