"""Tiny backbones, and synthetic classes that they can learn in a few steps."""

import zlib

import datasets
import numpy as np
import torch
import yaml
from peft import get_peft_model
from PIL import Image
from transformers import ViTImageProcessorPil, ViTModel

from nhlora_hf import ContinualArguments, ContinualTrainer, NHLoraConfig, Task, get_method
from nhlora_hf.tuner.adapter import Adapter

SIZE = 16
SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": SIZE, "patch_size": 4}
DEFAULT_OPTIONS = {"layers_to_transform": [1, 2], "r": 2, "r_max": 6, "damping_images": 16}
# The default planner, with thresholds under which every task trains, whatever a random backbone makes of it.
OPTIONS = DEFAULT_OPTIONS | {"easy_novelty": 0.0, "outgrown_ratio": 0.0}
PAPER_OPTIONS = DEFAULT_OPTIONS | {"train_tasks": "all", "r_min": 1, "shared_rank": 2}
BY_LAYOUT = {"prefix_grid": 2}  # within a domain, only their layout tells the synthetic classes apart
TRAINING = {"per_device_train_batch_size": 16, "num_train_epochs": 2, "disable_tqdm": True, "use_cpu": True}
TINTS = {
    "red": (190, 70, 70),
    "rose": (190, 70, 84),
    "green": (70, 190, 70),
    "blue": (70, 70, 190),
    "grey": (128, 128, 128),
}


def backbone(kind=ViTModel, seed=0, **options):
    torch.manual_seed(seed)
    options = SHAPE | {"initializer_range": 0.15} | options
    mlp = {"mlp_ratio": 2} if kind.config_class.model_type.startswith("dinov2") else {"intermediate_size": 64}
    return kind(kind.config_class(**mlp | options)).eval()


def processor():
    return ViTImageProcessorPil(size={"height": SIZE, "width": SIZE})


def adapted(model=None, method="nhlora", **options):
    """Every task trains, unless `train_tasks` is given."""
    train_tasks = options.get("train_tasks", "all" if method == "nhlora_paper" else None)
    shared = {None: OPTIONS, "auto": DEFAULT_OPTIONS}.get(train_tasks, PAPER_OPTIONS)
    return get_peft_model(backbone() if model is None else model, NHLoraConfig.preset(method, **shared | options))


def images(name, count, split="train", noise=25):
    """A class is a fixed pattern, which a trailing ' does not change. Its name's first word is its domain: a tint."""
    pattern = np.random.default_rng(zlib.crc32(name.rstrip("'").encode())).normal(0, 30, (4, 4, 3))
    pattern = (pattern - pattern.mean(axis=(0, 1))).repeat(4, 0).repeat(4, 1)
    chance = np.random.default_rng(zlib.crc32(f"{name}/{split}".encode()))
    grain = chance.normal(0, noise, (count, SIZE, SIZE, 3)) + chance.normal(0, noise / 3, (count, 1, 1, 3))
    pixels = pattern + grain + TINTS.get(name.split()[0], TINTS["grey"])
    return [Image.fromarray(image) for image in pixels.clip(0, 255).astype(np.uint8)]


def names(domain, count=4, start=0):
    return [f"{domain} {number}" for number in range(start, start + count)]


def dataset(classes, count=12, split="train", noise=25):
    pictures = [image for name in classes for image in images(name, count, split, noise)]
    return datasets.Dataset.from_dict({"image": pictures, "label": [name for name in classes for _ in range(count)]})


def task(classes, count=12, tested=5, noise=25, **options):
    test = dataset(classes, tested, "test", noise) if tested else None
    return Task.from_dataset(dataset(classes, count, noise=noise), test, **options)


STREAM = [names("red"), names("blue"), names("red", start=4)]


def stream():
    return [task(classes) for classes in STREAM]


def write_folder(root, classes, count=12, split="train"):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number, image in enumerate(images(name, count, split)):
            image.save(root / name / f"{number}.png")
    return root


def write_config(folder, base):
    order = [name for classes in STREAM for name in classes]
    write_folder(folder / "data/train", order)
    write_folder(folder / "data/test", order, 5, "test")
    keys = {"dataset": str(folder / "data"), "num_tasks": 3, "class_order": order, "base_model": base}
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(keys | TRAINING | {"method_args": OPTIONS, "output_dir": str(folder / "run")}))
    return path


def trainer(model, folder, callbacks=None, train_transform=None, **arguments):
    args = ContinualArguments(str(folder), **TRAINING | arguments)
    return ContinualTrainer(
        model, args, processing_class=processor(), callbacks=callbacks, train_transform=train_transform
    )


def pixels(classes=("red 0", "red 5", "blue 1", "green 0"), count=2):
    pictures = [image for name in classes for image in images(name, count, "probe")]
    return processor()(pictures, return_tensors="pt")["pixel_values"]


@torch.no_grad()
def logits(model):
    return model.eval()(pixel_values=pixels()).logits


def tensors(model):
    return {key: tensor.clone() for key, tensor in Adapter(model).tensors().items()}


def differing(first, second):
    """The keys at which two dicts of tensors are not bit-identical."""
    shared = first.keys() & second.keys()
    return sorted({*first, *second} - {key for key in shared if torch.equal(first[key], second[key])})


def actions(entry):
    return [decision["action"] for decision in entry["decisions"]]


# What each baseline needs to fit the tiny backbone.
BASELINES = {
    "simplecil": {},
    "ranpac": {"random_features": 200, "adapter_width": 4},
    "l2p": {"prompt_length": 2},
    "coda_prompt": {"components": 12, "prompted_blocks": 2},
    "cl_lora": {"shared_blocks": 1, "r": 2},
    "lora": {"r": 2},
    "joint": {"r": 2},
    "retrain": {"r": 2},
    "dualprompt": {"general_blocks": 1, "expert_blocks": 1},
    "ewc": {"r": 2, "fisher_images": 6},
    "lwf": {"r": 2},
}
REPLAY = {name: {"r": 2, "buffer_size": 10} for name in ("er", "derpp", "icarl")}


VIEWS = {"r": 2, "projector_width": 16, "projector_warmup": 1}
BUFFERED = VIEWS | {"buffer_size": 10}
REPRESENTATION = dict.fromkeys(["ssl_finetune", "cassle", "si", "pnn"], VIEWS)
REPRESENTATION |= dict.fromkeys(["co2l", "lump", "der"], BUFFERED)
METHODS = BASELINES | REPLAY | REPRESENTATION | {"linear_probe": {}}


def method(name, model=None, **options):
    """`name+nhlora` runs on NH-LoRA's adapters."""
    name, _, adapters = name.partition("+")
    if name not in METHODS:
        return adapted(model, name, **options)
    options = {"layers_to_transform": [1, 2]} | METHODS[name] | ({"adapters": adapters} if adapters else {}) | options
    return get_method(name)(backbone() if model is None else model, **options)


SPOTS = {"red": (0, 0), "green": (0, 8), "blue": (8, 0)}  # the corner that each label colours


def scenes(count, seed=0):
    """Grey images with any of three coloured corners, and the labels of each."""
    chance, found = np.random.default_rng(seed), []
    for _ in range(count):
        pixels = chance.normal(128, 12, (SIZE, SIZE, 3))
        labels = [name for name in SPOTS if chance.random() < 0.4]
        for name in labels:
            top, left = SPOTS[name]
            pixels[top : top + 8, left : left + 8] += np.subtract(TINTS[name], 128)
        found.append((Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), labels))
    return found


def parts(count, seed=0, defect=None, at=(4, 8)):
    """Grey images. A defect is a square of one patch in the colour that names it."""
    pixels = np.random.default_rng(seed).normal(128, 6, (count, SIZE, SIZE, 3))
    if defect:
        pixels[:, at[0] : at[0] + 4, at[1] : at[1] + 4] += np.subtract(TINTS[defect], 128)
    return [Image.fromarray(image) for image in pixels.clip(0, 255).astype(np.uint8)]


def save_all(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}.png" for number in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    return paths
