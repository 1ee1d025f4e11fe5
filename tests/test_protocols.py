"""The configs of published benchmarks, each on a stand-in with the real splits and columns."""

import json

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import ViTImageProcessorPil

from nhlora_hf.data.transforms import CropAndFlip, centre_crop_processor, random_box
from tests.support import tiny
from tests.support.processes import ROOT


def pictures(count, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 9, 12, 3), dtype=np.uint8)
    return list(map(Image.fromarray, pixels))


def hub_layout(folder, names, image, label, per_class, named=True, **others):
    folder.mkdir()
    for seed, (split, count) in enumerate(per_class.items()):
        labels = (list(range(len(names))) if named else names) * count
        columns = {image: pictures(len(labels), seed), label: labels}
        table = datasets.Dataset.from_dict(columns | {key: [value] * len(labels) for key, value in others.items()})
        table = table.cast_column(label, datasets.ClassLabel(names=names)) if named else table
        table.to_parquet(folder / f"{split}-00000-of-00001.parquet")


def pilot_layout(folder, names):
    for seed, split in enumerate(["train", "test"]):
        for name, image in zip(names, pictures(len(names), seed), strict=True):
            (folder / split / name).mkdir(parents=True)
            image.save(folder / split / name / "0.jpg")


SPLITS = {"train": 2, "test": 1}
STAND_INS = {
    "cifar100": (100, 10, lambda to, names: hub_layout(to, names, "img", "fine_label", SPLITS, coarse_label=0)),
    "cub200": (200, 20, lambda to, names: hub_layout(to, names, "image", "label", SPLITS, bbox=[0.0] * 4)),
    "cub200_dinov2": (200, 10, lambda to, names: hub_layout(to, names, "image", "label", SPLITS, bbox=[0.0] * 4)),
    "imagenet_r": (200, 10, lambda to, names: hub_layout(to, names, "image", "wnid", {"test": 5}, False, name="a")),
    "omnibenchmark": (300, 10, pilot_layout),
}
PILOTS_IMAGENET_R = (200, 10, pilot_layout, "--label_column", "label", "--validation_fraction", "null")


@pytest.mark.parametrize(
    ("name", "case"), [*STAND_INS.items(), ("imagenet_r", (*PILOTS_IMAGENET_R, "--method", "simplecil"))]
)
def test_a_protocol_runs_in_pilots_order(name, case, base, cli, tmp_path):
    classes, tasks, write, *flags = case
    names = [f"n{number:08d}" for number in range(classes)]
    write(tmp_path / "data", names)
    flags += ["--base_model", base, "--image_size", 8, "--layers_to_transform", 2, "--max_steps", 1, "--use_cpu"]
    flags += ["--dataset", tmp_path / "data", "--output_dir", tmp_path / "run", "--eval_every_tasks", tasks]
    outcome = cli("train", ROOT / f"configs/{name}.yaml", *flags, "--max_train_per_class", 2)
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "run/results.json").read_text())
    order = np.array(names)[np.random.RandomState(1993).permutation(classes)].reshape(tasks, -1)
    assert [task["classes"] for task in results["tasks"]] == order.tolist()
    assert sum(task["test_images"] for task in results["tasks"]) == classes and results["final_accuracy"] is not None
    preprocessing = results["config"]["preprocessing"]
    assert preprocessing["do_center_crop"]
    assert preprocessing["augmented"] == (name != "cub200_dinov2") != preprocessing["do_normalize"]


DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]


def domainnet_layout(folder, names):
    folder.mkdir()
    cells = [(label, domain) for label in range(len(names)) for domain in range(len(DOMAINS))]
    for seed, split in enumerate(["train", "test"]):
        labels, domains = zip(*(cell for cell in cells if (split, cell) != ("train", (0, 2))), strict=True)
        table = datasets.Dataset.from_dict({"image": pictures(len(labels), seed), "label": labels, "domain": domains})
        table = table.cast_column("label", datasets.ClassLabel(names=names))
        table.cast_column("domain", datasets.ClassLabel(names=DOMAINS)).to_parquet(folder / f"{split}.parquet")


def layout(image="image", label="label", splits=SPLITS, **others):
    return lambda to, names: hub_layout(to, names, image, label, splits, **others)


CIFAR100 = layout("img", "fine_label", coarse_label=0)
# The config, its flags, the stand-in and its classes; then the tasks, and each one's classes and test images.
REPRESENTATION = [
    ("split_mnist", [], layout(), 10, (5, 2, 2)),
    ("rotated_mnist", [], layout(), 10, (20, 10, 10)),
    ("cifar10", [], layout("img"), 10, (5, 2, 2)),
    ("cifar100_5", [], CIFAR100, 100, (5, 20, 20)),
    ("cifar100_20", [], CIFAR100, 100, (20, 5, 5)),
    ("tiny_imagenet", [], layout(splits={"train": 1, "valid": 1}), 200, (10, 20, 20)),
    ("imagenet100", [], layout(splits={"train": 1, "validation": 1}), 100, (5, 20, 20)),
    ("imagenet100", ["--same_classes", "shares"], layout(splits={"train": 5, "validation": 5}), 10, (5, 10, 10)),
    ("domainnet", [], domainnet_layout, 8, (6, 8, 8)),  # as in the real one, a class has no painting to train on
]


def test_every_representation_config_has_a_stand_in():
    assert {case[0] for case in REPRESENTATION} == {path.stem for path in ROOT.glob("configs/representation/*")}


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(("name", "flags", "write", "classes", "shape"), REPRESENTATION)
def test_a_representation_benchmark_runs(name, flags, write, classes, shape, base, cli, tmp_path):
    write(tmp_path / "data", [f"n{number:03d}" for number in range(classes)])
    flags = [*flags, "--base_model", base, "--image_size", 8, "--layers_to_transform", 2, "--max_steps", 1, "--use_cpu"]
    flags += ["--dataset", tmp_path / "data", "--output_dir", tmp_path / "run", "--eval_every_tasks", shape[0]]
    flags += ["--method", "cassle", "--method_args.projector_width", 8]
    outcome = cli("train", ROOT / f"configs/representation/{name}.yaml", *flags)
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "run/results.json").read_text())
    tasks = results["tasks"]
    assert (len(tasks), len(tasks[-1]["classes"])) == shape[:2]
    assert {task["test_images"] for task in tasks} == {shape[2]}
    assert len({task["data_fingerprint"] for task in tasks}) == len(tasks)
    assert all(results["probes"][probe]["backbone_accuracy"] is not None for probe in ("knn", "linear"))


def test_test_images_are_resized_to_256_and_cropped_and_not_normalised():
    image = pictures(1, 0)[0].resize((600, 400))
    expected = np.array(image.resize((384, 256), Image.Resampling.BICUBIC).crop((80, 16, 304, 240))) / 255
    found = centre_crop_processor(224)([image], return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(found, torch.tensor(expected).permute(2, 0, 1).float())


def test_a_centre_crop_can_keep_the_backbones_normalisation():
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    own = ViTImageProcessorPil(image_mean=mean.tolist(), image_std=deviation.tolist())
    image = pictures(1, 0)[0].resize((600, 400))
    cropped = np.array(image.resize((384, 256), Image.Resampling.BICUBIC).crop((80, 16, 304, 240))) / 255
    found = centre_crop_processor(224, own)([image], return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(found, torch.tensor((cropped - mean) / deviation).permute(2, 0, 1).float())


def test_training_crops_cover_5_to_100_percent():
    torch.manual_seed(0)
    boxes = np.array([random_box(500, 400) for _ in range(500)])
    wide, high = (boxes[:, 2:] - boxes[:, :2]).T
    shares, ratios = wide * high / 200_000, wide / high
    assert boxes.min() == 0 and boxes[:, 2].max() == 500 and boxes[:, 3].max() == 400
    assert (
        0.049 < shares.min() < 0.06 and shares.max() > 0.9 and 0.74 < ratios.min() < 0.77 and 1.3 < ratios.max() < 1.35
    )
    assert random_box(3000, 30) == (1480, 0, 1520, 30)  # no draw fits, so the centre


def test_a_training_crop_is_mirrored_half_the_time_and_not_cropped_again(monkeypatch):
    monkeypatch.setattr("nhlora_hf.data.transforms.random_box", lambda *size: (0, 0, *size))
    torch.manual_seed(0)
    image, transform = tiny.images("red", 1)[0], CropAndFlip(centre_crop_processor(16), 16)
    plain = torch.tensor(np.array(image) / 255).permute(2, 0, 1).float()
    views = [transform(image) for _ in range(100)]
    same, mirrored = (sum(torch.allclose(view, other) for view in views) for other in (plain, plain.flip(2)))
    assert same + mirrored == 100 and 35 < same < 65
