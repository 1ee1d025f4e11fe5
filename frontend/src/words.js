// Numbers and names as the page writes them.

export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
export const photos = (count) => counted(count, "photo");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`;
export const listed = (labels) => (labels === null ? "unknown defect" : labels.join(", ") || "no label");
export const date = (seconds) =>
  new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function duration(seconds) {
  return seconds < 90
    ? counted(Math.max(Math.round(seconds), 1), "second")
    : counted(Math.round(seconds / 60), "minute");
}

// With several labels on a photo, the page speaks of labels and not of classes.
export const noun = (project) => (project.kind === "multi_label" ? "label" : "class");
export const nouns = (project) => (project.kind === "multi_label" ? "Labels" : "Classes");

// A word of a shell command.
export const quoted = (text) => (/^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
