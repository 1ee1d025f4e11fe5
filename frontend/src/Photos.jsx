// The photos of one place in sections, with selection and what can be done to it, by mouse or keyboard.
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { makeTabStop, neighbour } from "../../nhlora_hf/review/grid.js";
import { Enlarged, LabelDialog, PhotoCard } from "./PhotoCard.jsx";
import { Waiting } from "./parts.jsx";
import { act, address, store, useAnswer } from "./store.js";
import { counted, photos } from "./words.js";

const PAGE = 60;
const MOST = 5000; // cards of a section
const SECTIONS = {
  doubtful: ["Doubtful", "The model is not sure of these, so your answers teach it most."],
  group: ["Something new?", "These look like each other, and unlike every class. Select them, and give them a name."],
  unknown: ["Unknown", "These are unlike everything that the model has learnt."],
  sure: ["Confident", "Look them over, and accept them together."],
  waiting: ["No suggestion yet", "Suggestions appear once there is a model and it has looked at these."],
  unreadable: ["Files that cannot be opened", "They are left out of learning."],
  suspects: ["Labels that may be wrong", "The model would label these differently."],
  duplicates: ["Duplicates", "Keep one. Exact copies in different classes are left out of learning."],
};
const ACTIONS = {
  accept: { text: "Accept", key: "a" },
  label: { text: "Label…", key: "l" },
  checks: { text: "Use as checks", key: "c" },
  images: { text: "Use for learning", key: "u" },
  restore: { text: "Restore", key: "r" },
  discard: { text: "Discard", key: "delete" },
};

// `query` is that of /api/photos, and `empty` is shown if it finds nothing.
export function Photos({ query, actions, empty }) {
  const [limit, setLimit] = useState(PAGE);
  const { answer, error } = useAnswer(address("photos", { ...query, limit }));
  const [chosen, setChosen] = useState(new Set());
  const [enlarged, setEnlarged] = useState();
  const [labelling, setLabelling] = useState();
  const root = useRef();
  const anchor = useRef(); // of a range that Shift selects
  const place = useRef(null); // of the focus among the cards, to which it returns once its card has left
  const elements = () => [...(root.current?.querySelectorAll(".card") ?? [])];

  useLayoutEffect(() => {
    if (place.current === null || document.activeElement !== document.body) return;
    const cards = elements();
    cards[Math.min(place.current, cards.length - 1)]?.querySelector(".picture").focus({ preventScroll: true });
  }, [answer]);

  if (!answer) return <Waiting error={error} />;
  const sections = answer.sections.filter(({ ids }) => ids.length);
  if (!sections.length) return empty;
  const all = sections.flatMap(({ ids }) => ids);
  const selected = [...new Set(all.filter((id) => chosen.has(id)))];
  const canAccept = sections.some(({ kind, ids, cards }) =>
    ids.some((id, index) => chosen.has(id) && (cards[index] ? cards[index].suggestion : kind !== "unknown")),
  );

  function select(ids, on) {
    const next = new Set(chosen);
    for (const id of ids) on ? next.add(id) : next.delete(id);
    setChosen(next);
  }

  function toggle(id, isRange) {
    const shown = sections.flatMap(({ cards }) => cards.map((card) => card.id));
    const ends = [id, isRange && shown.includes(anchor.current) ? anchor.current : id].map((own) => shown.indexOf(own));
    select(shown.slice(Math.min(...ends), Math.max(...ends) + 1), !chosen.has(id));
    anchor.current = id;
  }

  async function apply(action, ids, labels) {
    if (action === "label" && !labels) return setLabelling(ids);
    setLabelling();
    if (await act(`photos/${action}`, { ids, labels })) select(ids, false);
  }

  // With several labels, a choice adds to what was suggested, or takes from it.
  function choose(card, name) {
    const others = store.project.kind === "multi_label" ? card.suggestion : [];
    apply("label", [card.id], others.includes(name) ? others.filter((own) => own !== name) : [...others, name]);
  }

  function onKeyDown(event, section) {
    const element = event.target.closest(".card");
    const card = section.cards.find(({ id }) => id === element?.dataset.id);
    if (!card || event.altKey) return;
    const key = event.key === "Backspace" ? "delete" : event.key.toLowerCase();
    const action = actions.find((own) => ACTIONS[own].key === key);
    if (event.ctrlKey || event.metaKey) {
      if (key !== "a") return;
      select(section.ids, true);
    } else if (key.startsWith("arrow")) neighbour(elements(), element, event.key)?.querySelector(".picture").focus();
    else if (key === " ") toggle(card.id, event.shiftKey);
    else if (key === "escape") setChosen(new Set());
    else if (card.top?.[key - 1]) choose(card, card.top[key - 1][0]);
    else if (action) apply(action, selected.length ? selected : [card.id]);
    else return;
    event.preventDefault();
  }

  function onFocusIn({ target }) {
    const element = target.closest(".card");
    if (!element) return;
    makeTabStop(element);
    place.current = elements().indexOf(element);
  }

  return (
    <div ref={root} onFocusIn={onFocusIn}>
      <div class="toolbar" role="group" aria-label="Selected photos">
        <span role="status">
          {selected.length ? `${photos(selected.length)} selected` : "Select photos to change them"}
        </span>
        {actions.map((action) => (
          <button
            key={action}
            class={`button ${action === actions[0] ? "primary" : ""}`}
            disabled={!(action === "accept" ? canAccept : selected.length)}
            onClick={() => apply(action, selected)}
          >
            {ACTIONS[action].text}
          </button>
        ))}
      </div>
      {sections.map((section, number) => {
        const [title, advice] = SECTIONS[section.kind] ?? [];
        const isSelected = section.ids.every((id) => chosen.has(id));
        return (
          <section
            key={["group", "duplicates"].includes(section.kind) ? number : section.kind}
            class={`section ${section.kind}`}
          >
            <div class="heading">
              <h2>
                {title ?? photos(section.ids.length)}{" "}
                {title && <span class="count">{section.ids.length.toLocaleString("en")}</span>}
              </h2>
              <button class="link" onClick={() => select(section.ids, !isSelected)}>
                {isSelected ? "Select none" : "Select all"}
              </button>
              {advice && <p class="faint">{advice}</p>}
            </div>
            <div class="cards" onKeyDown={(event) => onKeyDown(event, section)}>
              {section.cards.map((card, index) => (
                <PhotoCard
                  key={card.id}
                  card={card}
                  isSelected={chosen.has(card.id)}
                  isTabStop={index === 0}
                  onSelect={(event) => toggle(card.id, event.shiftKey)}
                  onEnlarge={() => setEnlarged(card)}
                  onChoose={(name) => choose(card, name)}
                />
              ))}
            </div>
            {section.ids.length > section.cards.length && limit < MOST && (
              <button class="button more" onClick={() => setLimit(Math.min(limit + 2 * PAGE, MOST))}>
                Show more of the other {photos(section.ids.length - section.cards.length)}
              </button>
            )}
          </section>
        );
      })}
      {answer.more_sections > 0 && (
        <p class="faint">{counted(answer.more_sections, "further group")} will follow as you settle these.</p>
      )}
      <p class="keys faint">
        On a photo: <kbd>arrows</kbd> move, <kbd>Space</kbd> selects, <kbd>Enter</kbd> enlarges
        {query.place === "inbox" && (
          <>
            , <kbd>1</kbd>–<kbd>3</kbd> choose a label
          </>
        )}
        .{" "}
        {actions.map((action) => (
          <span key={action}>
            <kbd>{ACTIONS[action].key.toUpperCase()}</kbd> {ACTIONS[action].text.replace("…", "")}.{" "}
          </span>
        ))}
      </p>
      {enlarged && <Enlarged card={enlarged} onClose={() => setEnlarged()} />}
      {labelling && (
        <LabelDialog
          count={labelling.length}
          onLabel={(action, labels) => apply(action, labelling, labels)}
          onClose={() => setLabelling()}
        />
      )}
    </div>
  );
}
