// Discarded photos, and the recent changes of every tab.
import { Photos } from "../Photos.jsx";
import { Empty } from "../parts.jsx";
import { address, undo, useAnswer } from "../store.js";
import { date } from "../words.js";

export function Bin() {
  const { answer: history } = useAnswer(address("history"));
  return (
    <>
      <h1>Bin</h1>
      <Photos
        query={{ place: "bin" }}
        actions={["restore"]}
        empty={<Empty title="The bin is empty">Photos that you discard stay here, and can be restored.</Empty>}
      />
      {history?.length > 0 && (
        <section class="panel">
          <h2>Recent changes</h2>
          <ul class="history">
            {history.map(({ id, time, title, undone }) => (
              <li key={id}>
                <span>{title}</span> <span class="faint">{date(time)}</span>
                {undone ? (
                  <span class="faint">Undone</span>
                ) : (
                  <button class="link" aria-label={`Undo: ${title}`} onClick={() => undo(id)}>
                    Undo
                  </button>
                )}
              </li>
            ))}
          </ul>
        </section>
      )}
    </>
  );
}
