"""The format `coco`: one JSON object whose `annotations` join its `images` to its `categories` by their ids."""

from nhlora_hf.data.readers.documents import Document, as_dict, as_list, cell_text
from nhlora_hf.data.readers.finder import Finder
from nhlora_hf.data.readers.rows import Row
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.errors import require


def read_coco(document: Document, finder: Finder, reading: LoadOptions) -> list[Row] | None:
    """An image's labels are the categories of its annotations. Their boxes and outlines are not read."""
    data = document.mapping
    images = as_list(data.get("images"))
    if not (images and "id" in as_dict(images[0]) and ("categories" in data or "annotations" in data)):
        return None
    names: dict[str, str] = {}
    for _, entry in document.numbered(as_list(data.get("categories"))):
        key = cell_text(entry.get("id"))
        name = cell_text(entry.get("name")) or key
        require(names.setdefault(key, name) == name, f"{document.name} has two categories with the id {key:.60}")
    rows: dict[str, Row] = {}
    for _, image in document.numbered(images):
        key = cell_text(image.get("id"))
        require(key not in rows, f"{document.name} has two images with the id {key:.60}")
        path = next(filter(None, (cell_text(image.get(name)) for name in ("file_name", "path", "coco_url"))), "")
        rows[key] = Row(f"{document.name}, image {key:.60}", path, ())
    labels: dict[str, list[str]] = {key: [] for key in rows}
    for number, (_, annotation) in enumerate(document.numbered(as_list(data.get("annotations"))), 1):
        key = cell_text(annotation.get("image_id"))
        category = cell_text(annotation.get("category_id"))
        place = f"{document.name}, annotation {number}"
        require(key in rows, f"{place} has the image_id {key!r:.60}, which no image has")
        require(category and (category in names or not names), f"{place} has no category_id that is in categories")
        labels[key].append(names.get(category, category))
    for key, row in rows.items():
        row.labels, row.is_list = tuple(labels[key]), bool(data.get("annotations"))
    return list(rows.values())
