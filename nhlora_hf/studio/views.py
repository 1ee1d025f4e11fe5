"""What each screen shows, as JSON. Hold the project's lock around these."""

import io
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from PIL import Image

from nhlora_hf.data.images import kept, open_image
from nhlora_hf.handler import DECODING, to_rgb
from nhlora_hf.studio.project import Photo
from nhlora_hf.studio.session import Studio
from nhlora_hf.studio.versions import Version
from nhlora_hf.text import printable

ENOUGH_PHOTOS = 10  # of one class
LOW_RECALL = 0.8
COVER_PHOTOS = 5
SURE = 0.8  # the score from which a suggestion is not called doubtful
HISTORY = 30
Section = tuple[str, list[Photo]]


def state(studio: Studio) -> dict[str, Any]:
    """What every screen needs, and asks for again and again."""
    project, version = studio.project, studio.in_use
    facts = {"name": printable(project.root.name), "root": printable(project.root), "revision": studio.revision}
    facts |= {"kind": studio.kind, "normal": studio.normal, "problem": project.problem or studio.problem}
    facts |= {"in_use": version and version.name, "job": studio.job and studio.job.view()}
    return facts | studio.memo("state", lambda: _counts(studio), uses_answers=True)


def _covers(studio: Studio) -> dict[str, list[str]]:
    covers: dict[str, list[str]] = defaultdict(list)
    for photo in studio.photos_in("images"):
        for name in studio.project.labels_of(photo) or ():
            if len(covers[name]) < COVER_PHOTOS and not photo.problem:
                covers[name].append(photo.id)
    return covers


def _counts(studio: Studio) -> dict[str, Any]:
    project, version, changes = studio.project, studio.in_use, studio.changes
    covers = studio.memo("covers", lambda: _covers(studio))
    outcomes = _checked(studio, version) if version else []
    wrong = Counter(name for photo, is_right in outcomes if not is_right for name in project.labels_of(photo) or ())
    # The model may know a class whose photos were never in this project.
    leaving = {*changes.rename, *changes.merge, *changes.retire}
    names = sorted({*project.classes, *(version.classes if version else ())} - leaving, key=str.casefold)
    images, checks = studio.counts("images"), studio.counts("checks")
    classes = [
        {"name": name, "photos": images[name], "checks": checks[name], "cover": covers[name]}
        | {"needs_more": images[name] < ENOUGH_PHOTOS or wrong[name] > (1 - LOW_RECALL) * checks[name]}
        for name in names
    ]
    return {
        "classes": classes,
        "photos": {place: len(studio.photos_in(place)) for place in ("images", "inbox", "checks", "bin")},
        "changes": changes.counts(),
        "missing": changes.missing,
        "obstacle": None if version else studio.obstacle(),
        "can_choose_kind": not (studio.versions or studio.photos_in("images") or studio.photos_in("checks")),
        "problems": sum(len(photos) for _, photos in sections(studio, "problems", None, "")),
    }


def _said(answer: dict[str, Any], kind: str) -> list[str] | None:
    """The labels of an answer, or None for an unknown defect. Only there does a rejection count as the answer."""
    if kind == "multi_label":
        return [name for name, _ in answer["labels"]]
    return None if kind == "normal" and answer["label"] is None else [answer["top"][0][0]]


def _is_right(studio: Studio, version: Version, photo: Photo, answer: dict[str, Any]) -> bool:
    labels = studio.project.labels_of(photo) or []
    said = list(map(studio.present_name, _said(answer, version.kind) or ()))
    if version.kind == "multi_label":
        return all((name in said) == bool(value) for name, value in studio.project.cells.get(photo.path, {}).items())
    if version.kind == "normal" and labels[0] not in map(studio.present_name, version.classes):  # an unnamed defect
        return said != [studio.normal]
    return said == labels


def _checked(studio: Studio, version: Version) -> list[tuple[Photo, bool]]:
    """Whether each scored check is right. One that the version has learnt is no test of it."""
    answers = studio.answers(version)
    photos = [
        own for own in studio.photos_in("checks") if own.key and answers.get(own.key) and own.key not in version.held
    ]
    return [(photo, _is_right(studio, version, photo, answers[photo.key or 0])) for photo in photos]


def versions(studio: Studio) -> list[dict[str, Any]]:
    """Newest first."""
    found = []
    for version in reversed(studio.versions):
        outcomes = _checked(studio, version)
        waiting = sum(not own.problem and own.key not in studio.answers(version) for own in studio.photos_in("checks"))
        checks = {"checked": len(outcomes), "right": sum(is_right for _, is_right in outcomes), "waiting": waiting}
        tasks = version.own_tasks(studio.versions)
        added = tasks.start > 0 and any(version.log[position]["images"] for position in tasks)
        facts = {"name": version.name, "time": version.time, "classes": len(version.classes), "can_take_back": added}
        found.append(facts | checks | {"changes": version.changes(studio.versions)})
    return found


def comparison(studio: Studio, first: Version, second: Version) -> dict[str, Any]:
    """The checks that get another answer."""
    changed, compared = [], 0
    for photo in studio.photos_in("checks"):
        answers = [studio.answers(version).get(photo.key or 0) for version in (first, second)]
        if not (answers[0] and answers[1]):
            continue
        compared += 1
        sides: list[dict[str, Any]] = [
            {"said": _said(answer, version.kind), "right": _is_right(studio, version, photo, answer)}
            for version, answer in [(first, answers[0]), (second, answers[1])]
        ]
        if set(sides[0]["said"] or ()) != set(sides[1]["said"] or ()):
            changed.append(_card(studio, photo) | {"first": sides[0], "second": sides[1]})
    changed.sort(key=lambda card: (card["second"]["right"], not card["first"]["right"]))
    classes = set(first.classes), set(second.classes)
    return {
        "compared": compared,
        "changed": changed,
        "added": sorted(classes[1] - classes[0]),
        "removed": sorted(classes[0] - classes[1]),
    }


def suggestion(studio: Studio, photo: Photo) -> list[str] | None:
    """The labels that the version in use gives a photo, under their present names. None if it is unlike them all."""
    answer = studio.in_use and studio.answers(studio.in_use).get(photo.key or 0)
    if not answer or (answer["label"] is None and studio.kind != "multi_label"):
        return None
    names = list(dict.fromkeys(filter(None, map(studio.present_name, _said(answer, studio.kind) or ()))))
    return names if names or studio.kind == "multi_label" else None


def _choices(studio: Studio, answer: dict[str, Any]) -> list[tuple[str, float]]:
    """The likeliest classes that still exist, under their present names."""
    scores: dict[str, float] = defaultdict(float)
    for name, score in answer["top"]:
        if present := studio.present_name(name):
            scores[present] = min(scores[present] + score, 1)
    return sorted(scores.items(), key=lambda item: -item[1])[:3]


def _card(studio: Studio, photo: Photo) -> dict[str, Any]:
    card: dict[str, Any] = {
        "id": photo.id,
        "name": printable(photo.name),
        "labels": studio.project.labels_of(photo),
        "problem": photo.problem,
    }
    if photo.area == "bin":
        card["from"] = printable("/".join(photo.path.split("/")[2:-1]))
    return card


def _certainty(studio: Studio, answer: dict[str, Any]) -> float:
    if studio.kind == "multi_label":
        return min(max(score, 1 - score) for _, score in answer["top"])
    if studio.normal and answer["label"] == studio.normal:  # doubtful only as it nears the threshold
        return min(answer["score"], 1 - answer["anomaly"] ** 8)
    return answer["score"]


def _inbox(studio: Studio) -> list[Section]:
    version, found = studio.in_use, studio.findings("groups")
    answers, photos = studio.answers(version) if version else {}, studio.photos_in("inbox")
    certainties = {own.id: _certainty(studio, answer) for own in photos if (answer := answers.get(own.key or 0))}
    scored = sorted((own for own in photos if own.id in certainties), key=lambda own: certainties[own.id])
    is_known = {own.id: suggestion(studio, own) is not None for own in scored}
    unsure = {own.id: own for own in scored if not is_known[own.id] or certainties[own.id] < SURE}
    sure = [own for own in scored if own.id not in unsure]
    grouped = found["groups"] if version and found.get("version") == version.fingerprint else []
    groups = [[unsure.pop(own) for own in ids if own in unsure] for ids in grouped if len(unsure.keys() & ids) > 1]
    return [
        ("doubtful", [own for own in unsure.values() if is_known[own.id]]),
        *(("group", group) for group in groups),
        ("unknown", [own for own in unsure.values() if not is_known[own.id]]),
        ("sure", sure),
        ("waiting", [own for own in photos if own.id not in certainties]),
    ]


def _problems(studio: Studio) -> list[Section]:
    photos, found = (
        {own.id: own for own in studio.photos_in("images") + studio.photos_in("checks")},
        studio.findings("labels"),
    )
    copies = defaultdict(list)
    for photo in photos.values():
        copies[photo.key].append(photo)
    exact = [own for key, own in copies.items() if key and len(own) > 1]
    near = [[photos[own] for own in ids if own in photos] for ids in found.get("duplicates", [])]
    return [
        ("unreadable", [photo for photo in photos.values() if photo.problem]),
        ("suspects", [photos[own] for own in found.get("suspects", {}) if own in photos]),
        *(("duplicates", own) for own in exact + [own for own in near if len({photo.key for photo in own}) > 1]),
    ]


def sections(studio: Studio, place: str, name: str | None, search: str) -> list[Section]:
    """The photos of a screen, in order. `name` is a class, and `search` part of a file's name."""
    if place in ("inbox", "problems"):
        found = studio.memo(f"sections of {place}", lambda: (_inbox if place == "inbox" else _problems)(studio), True)
        return [section for section in found if section[1]]
    photos = [
        photo for photo in studio.photos_in(place) if name is None or name in (studio.project.labels_of(photo) or ())
    ]
    return [(place, [photo for photo in photos if search.casefold() in photo.name.casefold()])]


def page(studio: Studio, found: list[Section], limit: int) -> dict[str, Any]:
    """Up to `limit` cards of each section, with the ids of all, so that all can be selected."""
    answers, suspects = (
        studio.answers(studio.in_use) if studio.in_use else {},
        studio.findings("labels").get("suspects", {}),
    )

    def card(kind: str, photo: Photo) -> dict[str, Any]:
        own = _card(studio, photo) | {"area": photo.area}
        if studio.project.place_of(photo) == "inbox" and (answer := answers.get(photo.key or 0)):
            own |= {
                "top": _choices(studio, answer),
                "anomaly": answer["anomaly"],
                "suggestion": suggestion(studio, photo),
            }
        return own | ({"looks_like": suspects[photo.id]} if kind == "suspects" else {})

    shown = [
        {"kind": kind, "ids": [photo.id for photo in photos], "cards": [card(kind, photo) for photo in photos[:limit]]}
        for kind, photos in found[:limit]
    ]
    return {"sections": shown, "more_sections": max(len(found) - limit, 0)}


def history(studio: Studio) -> list[dict[str, Any]]:
    rows = studio.project.db.execute("SELECT id, time, title, undone FROM edits ORDER BY id DESC LIMIT ?", (HISTORY,))
    return [dict(zip(("id", "time", "title", "undone"), row, strict=True)) for row in rows]


def picture(source: Path | bytes, side: int) -> bytes:
    """A JPEG for the page. No file is passed on as it is, so none can be taken for a page or a script."""
    decoded, file = kept(open_image(source, least_side=side)), io.BytesIO()
    config: dict[str, Any] = {"decoding": DECODING}
    if decoded.is_deep(config):
        config["bit_depth"] = max(int(decoded.histogram().nonzero()[0].max(initial=0)).bit_length(), 8)
    image = to_rgb(decoded, config)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.save(file, "jpeg", quality=85, comment=b"")
    return file.getvalue()
