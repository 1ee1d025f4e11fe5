"""Time prediction, the server, learning and streams. results/README.md explains each row."""

import argparse
import http.client
import io
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from speed.timing import Row, compare, in_turn

from nhlora_hf import Classifier
from nhlora_hf.backbones.precision import has_bfloat16_units
from nhlora_hf.cli import predict
from nhlora_hf.cli.main import main as nhlora
from nhlora_hf.data.decoding import round_decoding
from nhlora_hf.data.sources import load_examples
from nhlora_hf.handler import onnx_session
from nhlora_hf.serving.runtimes import Route, import_openvino
from nhlora_hf.tuner.adapter import Adapter

ROOT = Path(__file__).parents[1]
CLIENTS = 8
ROUTES = {
    "predict": ("auto", "auto"),
    "predict_float32": ("auto", "float32"),
    "predict_onnxruntime": ("onnxruntime", "float32"),
    "predict_torch_bfloat16": ("torch", "bfloat16"),
    "predict_torch": ("torch", "float32"),
}
Rows = dict[str, Row]


class Bench:
    """What is slow to make is kept in `work`, so that the timed rows can run apart from it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work, self.repeats = options, options.work, options.repeats
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / name)
        return self.work / name

    @cached_property
    def examples(self) -> Any:
        return load_examples(self.options.dataset, ["test"], None, None, False)

    @cached_property
    def adapter(self) -> Path:
        def copy(folder: Path) -> None:
            given = Classifier.load(self.options.adapter)
            Classifier(given.model, round_decoding(given.processor, [], None, first_round=True)).save(folder)

        return self.made("adapter", copy)

    @cached_property
    def base(self) -> str:
        return str(Adapter(Classifier.load(self.adapter).model).config.base_model_name_or_path)

    @cached_property
    def pipeline(self) -> Any:
        return transformers.pipeline("image-classification", self.base, device=self.device, dtype=torch.float32)

    def photos(self, size: tuple[int, int], count: int) -> list[Path]:
        """Enlarged, with grain, since a smooth picture would decode faster than a photo does."""

        def write(folder: Path) -> None:
            folder.mkdir(parents=True)
            grain = Image.effect_noise(size, 40).convert("RGB")
            for number in range(count):
                image = self.examples.image(number * len(self.examples) // count).resize(size)
                Image.blend(image, grain, 0.1).save(folder / f"{number}.jpg", quality=90)

        return sorted(self.made(f"photos-{size[0]}", write).iterdir())

    def command(self, files: list[Path], backend: str = "auto", precision: str = "auto") -> Callable[[], None]:
        """All of `nhlora predict` but loading the model, which the reference is spared too."""

        def run() -> None:
            with mock.patch.object(predict, "load_model", return_value=loaded), redirect_stdout(io.StringIO()):
                assert nhlora(["predict", str(self.adapter), *map(str, files), "--json"]) == 0

        loaded = predict.load_model(str(self.adapter), None, Route(backend, precision), float("inf"))
        run.__name__ = str(loaded.route)
        return run

    def peers(self, files: list[Path]) -> dict[str, Callable[[], object]]:
        """The pipeline's preprocessing and bare backbone in each runtime, at the precision that it prefers."""

        def pixels(file: Path) -> Any:
            return self.pipeline.image_processor(Image.open(file), return_tensors="np")["pixel_values"]

        def export(path: Path) -> None:
            example = (torch.from_numpy(pixels(files[0])),)
            torch.onnx.export(self.pipeline.model.cpu(), example, path, input_names=["pixels"], external_data=False)

        path, threads = self.made("bare.onnx", export), torch.get_num_threads()
        session = onnx_session(path.read_bytes(), threads, ("CPU",))
        compiled = import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
        return {
            "bare in onnxruntime": lambda: [session.run(None, {"pixels": pixels(file)}) for file in files],
            "bare in openvino": lambda: [compiled(pixels(file)) for file in files],
        }

    def against_pipeline(self, works: dict[str, Any], files: list[Path], batches: list[int]) -> Rows:
        names = list(map(str, files))
        references = {f"pipeline {batch}": partial(self.pipeline, names, batch_size=batch) for batch in batches}
        self.pipeline(names[:2])
        times = in_turn(works | references, self.repeats)
        best = min(references, key=lambda name: median(times[name]))
        rates = {name: [len(files) / seconds for seconds in own] for name, own in times.items()}
        rows = {name: compare(rates[name], rates[best], "images/s") | {"route": works[name].__name__} for name in works}
        if peers := [name for name in works if name.startswith("bare")]:
            peer = min(peers, key=lambda name: median(times[name]))
            rows["against_peer"] = compare(times["predict"], times[peer]) | {"peer": peer}
        return {name: row for name, row in rows.items() if name not in peers}


def prepare(bench: Bench) -> Rows:
    small = bench.photos((500, 375), bench.options.files)
    bench.photos((4000, 3000), bench.options.files // 4), bench.peers(small)
    for route in ROUTES.values():
        bench.command(small, *route)
    return {}


def files(bench: Bench) -> Rows:
    small, large = bench.photos((500, 375), bench.options.files), bench.photos((4000, 3000), bench.options.files // 4)
    works = {name: bench.command(small, *route) for name, route in ROUTES.items()}
    rows = bench.against_pipeline(works | bench.peers(small), small, [1, 8])
    return rows | bench.against_pipeline({"predict_large": bench.command(large)}, large, [1])


def agreement(bench: Bench) -> Rows:
    """Of `auto` with torch in float32, on the test images as they are."""
    images = [bench.examples.image(index) for index in range(len(bench.examples))]
    classifiers = [Classifier.load(bench.options.adapter, backend=backend) for backend in ("torch", "auto")]
    exact, fast = ([own.label for own in classifier.predict(images)] for classifier in classifiers)

    def equal(first: list[Any], second: list[Any]) -> int:
        return sum(one == other for one, other in zip(first, second, strict=True))

    row = {
        "images": len(images),
        "same": equal(exact, fast),
        "route": f"{classifiers[1].backend} in {classifiers[1].precision}",
    }
    row["right"] = [equal(own, bench.examples.labels) for own in (exact, fast)]
    return {f"agreement_{Path(bench.options.dataset).name}": row}


@contextmanager
def _server(*words: object) -> Iterator[Callable[..., Any]]:
    """Yields what posts a file's bytes to it, and returns the version that answered and the reply."""

    def post(content: bytes) -> tuple[str | None, Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/", content)
            reply = connection.getresponse()
            return reply.getheader("X-Model-Version"), json.loads(reply.read())

    command = [sys.executable, "-m", "nhlora_hf", "serve", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            port = int(process.stdout.readline().rpartition(":")[2])
            yield post
        finally:
            process.terminate()


def server(bench: Bench) -> Rows:
    photos = bench.photos((500, 375), bench.options.files)
    contents = [file.read_bytes() for file in photos]
    with _server(bench.adapter) as post, ThreadPoolExecutor(CLIENTS) as pool:

        def served() -> None:
            assert all(version for version, _ in pool.map(post, contents))

        times = in_turn({"serve": served, "predict": bench.command(photos)}, bench.repeats + 1)
    serve, alone = ([len(photos) / seconds for seconds in own[1:]] for own in times.values())
    return {"serve": compare(serve, alone, "images/s")}


def reloads(bench: Bench) -> Rows:
    """2,000 requests, while a link moves over the first three tasks of a run."""
    folders, link = sorted(bench.options.run.resolve().glob("task-*"))[:3], bench.work / "current"
    contents = [file.read_bytes() for file in bench.photos((500, 375), bench.options.files)]
    expected, replies = [Classifier.load(folder).predict(contents) for folder in folders], []
    link.unlink(missing_ok=True)
    link.symlink_to(folders[0])
    with _server(link, "--reload_seconds", 0.1) as post, ThreadPoolExecutor(CLIENTS) as pool:
        for index, reply in enumerate(pool.map(post, (contents[n % len(contents)] for n in range(2000)))):
            replies.append(reply)
            if index in (400, 1200):
                (bench.work / "next").symlink_to(folders[1 + (index > 400)])
                (bench.work / "next").replace(link)
    versions = list(dict.fromkeys(version for version, _ in replies if version))
    pairs = [(r[0], expected[versions.index(v)][n % len(contents)]) for n, (v, r) in enumerate(replies) if v]
    row = {"requests": len(replies), "errors": len(replies) - len(pairs), "versions": len(versions)}
    row["changed_labels"] = sum(ours["label"] != theirs.label for ours, theirs in pairs)
    return {"reloads": row | {"largest_change": max(abs(ours["score"] - theirs.score) for ours, theirs in pairs)}}


def learning(bench: Bench) -> Rows:
    """The whole command, against the release's, with the same training. The accuracies are on `test`."""
    seconds, accuracies, settings = [], [], ["--effort", "full", "--num_train_epochs", 3]
    for code in (ROOT, bench.options.released):
        folder, started = bench.work / f"learnt-{time.time_ns()}", time.perf_counter()
        _python("-P", "-m", "nhlora_hf", "learn", bench.options.dataset, "--output_dir", folder, *settings, code=code)
        seconds.append(time.perf_counter() - started)
        accuracies.append(
            Classifier.load(folder, backend="torch")
            .to("cpu", precision="auto")
            .evaluate(bench.options.dataset)["accuracy"]
        )
    return {"learn": compare(seconds[:1], seconds[1:]) | {"accuracies": accuracies}}


def easy_round(bench: Bench) -> Rows:
    """The default `learn` on data that needs no training, against the pipeline over the same files."""

    def write(folder: Path) -> None:
        examples = load_examples(bench.options.easy, ["train"], None, None, False)
        for index, label in enumerate(examples.labels):
            (folder / label).mkdir(parents=True, exist_ok=True)
            examples.image(index).save(folder / label / f"{index}.jpg", quality=95)

    folder, classifier = bench.made("easy", write), Classifier.create(bench.base)
    works: dict[str, Any] = {
        "pipeline": partial(bench.pipeline, list(map(str, folder.rglob("*.jpg"))), batch_size=8),
        "learn": partial(classifier.learn, folder, bench.work / f"learnt-{time.time_ns()}"),
    }
    times = in_turn(works, 1)
    return {"easy_round": compare(times["learn"], times["pipeline"])}


def _python(*words: object, code: Path = ROOT) -> str:
    environment = os.environ | {"PYTHONPATH": str(code)}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def _round(*words: object) -> Any:
    return json.loads(_python("-m", "speed.rounds", *words, code=ROOT / "scripts").splitlines()[-1])


def streams(bench: Bench) -> Rows:
    return {"streams": {str(images): _round("stream", images) for images in (20_000, 200_000)}}


def many_classes(bench: Bench) -> Rows:
    return {"many_classes": {"classes": 10_000, "peak_gb": round(_round("many_classes", 10_000), 2)}}


def start(bench: Bench) -> Rows:
    (photo, *_), command = bench.photos((500, 375), bench.options.files), partial(_python, "-m", "nhlora_hf")
    bench.command([photo])  # which fills the cache
    works = {"photo": partial(command, "predict", bench.adapter, photo), "peft": partial(_python, "-c", "import peft")}
    return {"one_photo": compare(*in_turn(works, bench.repeats).values())}  # type: ignore[arg-type]


# A new process inherits its parent's peak of memory, so those rows come while ours is low.
GROUPS = {
    group.__name__: group
    for group in (many_classes, streams, prepare, files, server, learning, easy_round, start, agreement, reloads)
}


def cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    found = path.exists() and re.search(r"model name\s*: (.*)", path.read_text())
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", required=True, help="one that knows the classes of the data")
    parser.add_argument("--dataset", required=True, help="with the splits train and test")
    parser.add_argument("--work", type=Path, required=True, help="a folder for photos and exports, which are kept")
    parser.add_argument("--released", type=Path, help="for learning: a checkout of release 0.1.0")
    parser.add_argument("--easy", help="for easy_round: data on which the planner trains nothing")
    parser.add_argument("--run", type=Path, help="for reloads: a run folder of three tasks, on a small backbone")
    parser.add_argument("--rows", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--files", type=int, default=24, help="how many photos are timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("serving.json"), help="rows that were not run are kept")
    options = parser.parse_args()
    for row, needed in [("learning", "released"), ("easy_round", "easy"), ("reloads", "run")]:
        if row in options.rows and getattr(options, needed) is None:
            parser.error(f"{row} needs --{needed}")
    transformers.logging.set_verbosity_error()
    bench = Bench(options)
    for name in (name for name in GROUPS if name in options.rows):
        rows = GROUPS[name](bench)
        print(json.dumps(rows), flush=True)
        results = json.loads(options.output.read_bytes()) if options.output.exists() else {}
        if name == "files":
            device = torch.cuda.get_device_name() if bench.device.type == "cuda" else cpu_name()
            units = has_bfloat16_units(bench.device)
            rows["hardware"] = {"device": device, "threads": torch.get_num_threads(), "bfloat16_units": units}
        options.output.write_text(json.dumps(results | rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
