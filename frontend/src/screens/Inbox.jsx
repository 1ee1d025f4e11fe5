// New photos, which wait for a label.
import { AddPhotos } from "../AddPhotos.jsx";
import { Photos } from "../Photos.jsx";
import { Empty } from "../parts.jsx";
import { upload } from "../uploading.js";

export function Inbox({ project }) {
  const empty = (
    <Empty title="The inbox is empty">
      Add new photos, and the model suggests a label for each. Accept or correct them, then press Learn.
    </Empty>
  );
  return (
    <>
      <h1>Inbox</h1>
      <AddPhotos onFiles={(files) => upload(files, "inbox")}>
        Drop new photos here, or copy them into the project's inbox folder.
      </AddPhotos>
      <Photos
        query={{ place: "inbox" }}
        actions={[...(project.in_use ? ["accept"] : []), "label", "discard"]}
        empty={empty}
      />
    </>
  );
}
