"""Streams and large Parquet files stay on disk, and give what a table in memory gives."""

import tracemalloc

import datasets
import numpy as np
import pyarrow
import pytest
from PIL import Image

from nhlora_hf.data.readers import tables
from nhlora_hf.data.sequences import Spool
from nhlora_hf.data.sources import load_examples

IMAGES, SIDE = 120, 160  # 9 MB of noise


def rows():
    chance = np.random.default_rng(0)
    for number in range(IMAGES):
        yield {
            "image": Image.fromarray(chance.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)),
            "label": "ab"[number % 2],
        }


@pytest.mark.parametrize("form", ["stream", "shards"])
def test_the_images_are_not_held_in_memory(form, tmp_path, monkeypatch):
    data = datasets.IterableDataset.from_generator(rows)
    if form == "shards":
        monkeypatch.setattr(tables, "MAX_HELD_BYTES", 0)
        table, data = datasets.Dataset.from_list(list(rows())), tmp_path
        for shard in range(3):
            table.shard(3, shard).to_parquet(tmp_path / f"train-0000{shard}-of-00003.parquet")
        del table
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    examples = load_examples(data, ["train"], None, None, False)
    held = tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < IMAGES * SIDE**2 * 3 / 4
    found = {examples.image(index).tobytes(): label for index, label in enumerate(examples.labels)}
    assert found == {row["image"].tobytes(): row["label"] for row in rows()}


def test_a_spool_is_a_list():
    chance, spool, expected = np.random.default_rng(0), Spool(), []
    for size in chance.integers(20_000, size=50):
        expected.append(chance.bytes(size))
        spool.append(expected[-1])
        place = int(chance.integers(-len(expected), len(expected)))
        assert spool[place] == expected[place]
    assert list(spool) == expected
