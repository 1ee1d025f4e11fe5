"""`review.html`: one file with its pictures, style and script inside, which shows the most important images."""

import base64
import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from nhlora_hf.review.heat import COLOURS, scaled
from nhlora_hf.review.sheet import COLUMNS
from nhlora_hf.text import printable

PAGE_NAME = "review.html"
PHOTO_SIDE = 640  # pixels at most: enough for the enlarged view, at about 50 kB a photo
HEAT_SIDE = 256
MAX_LISTED = 100  # titles of blocks that have no room for an image
LEAST_SHOWN = 4  # images of a block, where there is no room for all blocks


@dataclass(frozen=True)
class Block:
    """Images that belong together, by their rows in the sheet, the most important first."""

    title: str
    rows: list[int]
    is_group: bool = False  # it can be named. Its rows run from its core to its edge
    shown: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    advice: str
    blocks: list[Block]

    @property
    def images(self) -> int:
        return sum(len(block.rows) for block in self.blocks)

    @property
    def left_out(self) -> int:
        return self.images - sum(len(block.shown) for block in self.blocks)


def fitted(sections: list[Section], max_images: int) -> list[Section]:
    """The sections with `max_images` shown, shared evenly among them and among their first blocks.

    Every group shows at least one image, even if that takes more, as a group that is not shown cannot be named.
    """
    reserved = [sum(block.is_group for block in section.blocks) for section in sections]
    wants = [section.images - groups for section, groups in zip(sections, reserved, strict=True)]
    shares = _shares(wants, max(max_images - sum(reserved), 0))
    result = []
    for section, groups, share in zip(sections, reserved, shares, strict=True):
        least = np.cumsum([min(len(block.rows), LEAST_SHOWN) for block in section.blocks])
        first = section.blocks[: max(int((least <= share).sum()), groups, 1)]
        counts = _shares([len(block.rows) for block in first], groups + share)
        blocks = [replace(block, shown=_chosen(block, count)) for block, count in zip(first, counts, strict=True)]
        result.append(replace(section, blocks=blocks + section.blocks[len(first) :]))
    return result


def _shares(wants: list[int], room: int) -> list[int]:
    """Equal shares, where what one does not want goes to the others."""
    shares = [0] * len(wants)
    for served, index in enumerate(sorted(range(len(wants)), key=lambda index: (wants[index], -index))):
        shares[index] = min(wants[index], room // (len(wants) - served))
        room -= shares[index]
    return shares


def _chosen(block: Block, count: int) -> list[int]:
    """A group's name goes to all its images, so its edge is shown as well as its core."""
    places = np.linspace(0, len(block.rows) - 1, count).round().astype(int) if block.is_group else range(count)
    return [block.rows[place] for place in places]


def pictures(image: Image.Image, heated: Image.Image) -> dict[str, str]:
    """An RGB photo and its heat map, as addresses."""
    return {"photo": _address(scaled(image, min(PHOTO_SIDE, max(image.size)))), "heat": _address(heated)}


def _address(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "jpeg", quality=80, comment=b"")  # Pillow would copy the original's comment
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def page_text(
    sections: list[Section],
    rows: list[list[str]],
    classes: list[str],
    card: Callable[[int], dict[str, Any]],
    **facts: Any,
) -> str:
    """The page. `rows` are the sheet's, and `card` describes the image of one of them."""
    loader = PackageLoader("nhlora_hf.review", ".")
    environment = Environment(loader=loader, undefined=StrictUndefined, autoescape=True, trim_blocks=True)
    environment.filters |= {"text": printable, "short": lambda name: "/".join(PurePath(name).parts[-2:])}
    blocks = [block for section in sections for block in section.blocks if block.shown]
    cards = {row: card(row) for row in sorted({row for block in blocks for row in block.shown})}
    data = {"columns": COLUMNS, "rows": rows, "groups": [block.rows for block in blocks if block.is_group]}
    key = hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]
    # The studio imports the first as a module.
    script = "".join(loader.get_source(environment, name)[0] for name in ("grid.js", "page.js")).replace(
        "\nexport ", "\n"
    )
    return environment.get_template("page.html.jinja").render(
        sections=sections,
        rows=rows,
        cards=cards,
        classes=classes,
        max_listed=MAX_LISTED,
        heat_colours=", ".join(f"rgb({red} {green} {blue})" for red, green, blue, _ in COLOURS),
        data=data | {"key": key},
        style="".join(loader.get_source(environment, name)[0] for name in ("cards.css", "page.css")),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **facts,
    )
