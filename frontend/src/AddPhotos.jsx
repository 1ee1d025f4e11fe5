// The ways in which photos arrive: a drop, a file chooser and the camera.
import { useEffect, useRef, useState } from "preact/hooks";
import { Dialog, Waiting } from "./parts.jsx";
import { chosenFiles, droppedFiles } from "./uploading.js";
import { photos } from "./words.js";

export function DropZone({ onFiles, class: classes = "", children, ...rest }) {
  const [isOver, setOver] = useState(false);
  function over(event) {
    event.preventDefault();
    event.stopPropagation();
    setOver(true);
  }
  async function drop(event) {
    over(event);
    setOver(false);
    onFiles(await droppedFiles(event.dataTransfer));
  }
  return (
    <div
      class={`${classes} ${isOver ? "over" : ""}`}
      onDragOver={over}
      onDragLeave={() => setOver(false)}
      onDrop={drop}
      {...rest}
    >
      {children}
    </div>
  );
}

export function ChooseFiles({ onFiles, folder, single, children }) {
  const input = useRef();
  function choose(event) {
    if (event.target.files.length) onFiles(chosenFiles(event.target.files));
    event.target.value = "";
  }
  return (
    <>
      <button class="button" onClick={() => input.current.click()}>
        {children}
      </button>
      <input ref={input} type="file" hidden multiple={!single} webkitdirectory={folder} onChange={choose} />
    </>
  );
}

export function UseCamera({ onFiles, single }) {
  const [isOpen, setOpen] = useState(false);
  function take(files) {
    onFiles(files);
    if (single) setOpen(false);
  }
  return (
    <>
      <button class="button" onClick={() => setOpen(true)}>
        Camera
      </button>
      {isOpen && <Camera onFiles={take} onClose={() => setOpen(false)} />}
    </>
  );
}

function Camera({ onFiles, onClose }) {
  const video = useRef();
  const [error, setError] = useState();
  const [isReady, setReady] = useState(false);
  const [taken, setTaken] = useState(0);
  useEffect(() => {
    const opening = navigator.mediaDevices.getUserMedia({
      video: { facingMode: "environment", width: { ideal: 1280 } },
    });
    opening.then(
      (stream) => video.current && (video.current.srcObject = stream),
      () => setError("No camera could be opened. Connect one, and allow this page to use it"),
    );
    return () =>
      opening.then(
        (stream) => stream.getTracks().forEach((track) => track.stop()),
        () => {},
      );
  }, []);
  async function take() {
    const canvas = new OffscreenCanvas(video.current.videoWidth, video.current.videoHeight);
    canvas.getContext("2d").drawImage(video.current, 0, 0);
    const file = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
    setTaken((count) => count + 1);
    onFiles([{ file, name: `camera-${new Date().toISOString().replace(/\D/g, "")}.jpg` }]);
  }
  return (
    <Dialog title="Camera" onClose={onClose}>
      <div class="dialog-body">
        {error ? (
          <Waiting error={error} />
        ) : (
          <video ref={video} autoplay muted playsinline onPlaying={() => setReady(true)} />
        )}
        <div class="row">
          <button class="button primary" disabled={!isReady} onClick={take}>
            Take a photo
          </button>
          <span role="status">{taken > 0 && `${photos(taken)} taken`}</span>
        </div>
      </div>
    </Dialog>
  );
}

export function AddPhotos({ onFiles, camera = true, children }) {
  return (
    <DropZone class="drop" onFiles={onFiles}>
      <p>{children}</p>
      <div class="row">
        <ChooseFiles onFiles={onFiles}>Choose photos or a zip</ChooseFiles>
        <ChooseFiles onFiles={onFiles} folder>
          Choose a folder
        </ChooseFiles>
        {camera && <UseCamera onFiles={onFiles} />}
      </div>
    </DropZone>
  );
}
