"""Compare the image size that `learn` chooses with 224 px, on boards of DeepPCB that have one defect each."""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path

from PIL import Image

from nhlora_hf import Classifier
from nhlora_hf.classifier.round_settings import choose_image_size
from nhlora_hf.data.sources import load_examples
from nhlora_hf.tuner.adapter import Adapter

BOARD, SIDE = 640, 448  # pixels
DEFECTS = ("open", "short", "mouse bite", "spur", "spurious copper", "pin hole")


def boards(root: Path, listing: str, per_class: int) -> dict[str, list[Image.Image]]:
    """Each is a defect-free template with one defect of its tested twin pasted in, cropped at random around it."""
    chance = random.Random(0)
    found: dict[str, list[Image.Image]] = defaultdict(list)
    lines = [line.split() for line in (root / listing).read_text().splitlines()]
    for picture, notes in chance.sample(lines, len(lines)):
        defects = [list(map(int, line.split())) for line in (root / notes).read_text().splitlines()]
        left, top, right, bottom, kind = min(defects, key=lambda own: len(found[DEFECTS[own[4] - 1]]))
        if len(found[DEFECTS[kind - 1]]) < per_class:
            board, tested = (Image.open(root / picture.replace(".jpg", f"_{own}.jpg")) for own in ("temp", "test"))
            board.paste(tested.crop((left, top, right, bottom)), (left, top))
            x, y = (
                chance.randint(max(end - SIDE, 0), min(start, BOARD - SIDE))
                for start, end in [(left, right), (top, bottom)]
            )
            found[DEFECTS[kind - 1]].append(board.crop((x, y, x + SIDE, y + SIDE)))
    return dict(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="DeepPCB's folder PCBData")
    root = parser.parse_args().root
    train, test = boards(root, "trainval.txt", 24), boards(root, "test.txt", 25)
    classifier = Classifier.create()
    with Adapter(classifier.model).eval_no_grad():
        chosen = choose_image_size(
            Adapter(classifier.model), classifier.processor, load_examples(train, ["train"], None, None, False)
        )
    accuracies = {}
    for size in sorted({224, chosen}):
        classifier = Classifier.create(image_size=size)
        with tempfile.TemporaryDirectory() as folder:
            classifier.learn(train, folder, effort="head", hold_back=False, disable_tqdm=True)
        accuracies[size] = classifier.evaluate(test)["accuracy"]
    print(json.dumps({"chosen": chosen, "accuracies": accuracies}))


if __name__ == "__main__":
    main()
