"""The studio's routes, and the guard that every request passes."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles

from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.serving.web import make_app
from nhlora_hf.studio import editing, views
from nhlora_hf.studio.project import Photo
from nhlora_hf.studio.session import Studio
from nhlora_hf.studio.uploads import MAX_PHOTO_BYTES, MAX_ZIP_BYTES, Upload
from nhlora_hf.studio.versions import counted_photos
from nhlora_hf.text import printable

LOCAL_HOSTS = ("127.0.0.1", "localhost")
MAX_JSON_BYTES = 2**23
FRESH_SECONDS = 1.0  # for which a look at the disk serves further requests
SIDES = {"small": 256, "large": 1600}
CONTENT_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; frame-ancestors 'none'"
HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
Area = Literal["images", "inbox", "checks"]
api = APIRouter(prefix="/api")


def studio_app(studio: Studio, token: str) -> FastAPI:
    app = make_app("nhlora studio")
    app.state.studio = studio
    app.include_router(api)
    app.mount("/", StaticFiles(packages=[("nhlora_hf.studio", "static")], html=True))

    @app.exception_handler(NHLoraError)
    @app.exception_handler(OSError)
    def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"error": printable(first_line(error))}, 400)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = _refusal(request, token) or await answer(request)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-cache")
        return response

    return app


def _refusal(request: Request, token: str) -> Response | None:
    """Any web page can send requests to this computer, and so can its other users."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name, _, port = host.partition(":")
    if name not in LOCAL_HOSTS or not (port or "0").isdecimal() or origin not in (None, f"http://{host}"):
        return PlainTextResponse("The studio answers only its own page, on this computer.", 403)

    def matches(given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), token.encode())

    cookie = f"nhlora-studio-{port}"  # cookies are shared by all ports
    if request.method == "GET" and request.url.path == "/" and matches(request.query_params.get("token")):
        response = RedirectResponse("/", 303)  # which takes the token out of the address bar
        response.set_cookie(cookie, token, httponly=True, samesite="lax")
        return response
    has_cookie = matches(request.cookies.get(cookie)) and (origin or request.method in ("GET", "HEAD"))
    if not (has_cookie or matches(request.headers.get("authorization", "").removeprefix("Bearer "))):
        return PlainTextResponse("Open the address that `nhlora studio` printed. It ends in a token.", 401)
    is_upload = request.url.path in ("/api/upload", "/api/try")
    length = request.headers.get("content-length", "0")
    if not is_upload and (
        "transfer-encoding" in request.headers or not length.isdecimal() or int(length) > MAX_JSON_BYTES
    ):
        return JSONResponse({"error": "The request is too large"}, 413)
    return None


def _studio(request: Request) -> Studio:
    return request.app.state.studio


Own = Annotated[Studio, Depends(_studio)]


@contextmanager
def _current(studio: Studio, max_age: float = FRESH_SECONDS) -> Iterator[None]:
    with studio.project.lock:
        studio.refresh(max_age)
        yield


def _by_id(studio: Studio) -> dict[str, Photo]:
    return studio.memo("ids", lambda: {photo.id: photo for photo in studio.project.photos.values()})


def _path(studio: Studio, photo: str) -> Path:
    with studio.project.lock:
        if photo not in _by_id(studio):
            raise HTTPException(404, "That photo has moved")
        return studio.project.root / _by_id(studio)[photo].path


@api.get("/state")
def state(studio: Own) -> Response:
    with _current(studio):
        return JSONResponse(views.state(studio))


@api.get("/photos")
def photos(
    studio: Own,
    place: Area | Literal["bin", "problems"],
    name: str | None = None,
    search: str = "",
    limit: Annotated[int, Query(ge=1, le=5000)] = 60,
) -> Response:
    with _current(studio):
        return JSONResponse(views.page(studio, views.sections(studio, place, name, search), limit))


@api.get("/picture/{photo}")
def picture(studio: Own, photo: str, size: Literal["small", "large"] = "small") -> Response:
    content = views.picture(_path(studio, photo), SIDES[size])
    return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400, immutable"})


@api.get("/look/{photo}")
def look(studio: Own, photo: str) -> Any:
    return studio.viewer.call("look", studio.version(None).folder, str(_path(studio, photo)))


async def _receive(request: Request, path: Path, limit: int) -> None:
    too_large = HTTPException(413, f"it is over the limit of {limit // 10**6:,} MB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    with path.open("wb") as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > limit:
                raise too_large
            file.write(chunk)


@contextmanager
def _scratch(studio: Studio, suffix: str = "") -> Iterator[Path]:
    path = studio.work / f"{secrets.token_hex(8)}{suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@api.post("/try")
async def try_photo(studio: Own, request: Request) -> Any:
    """The photo is not kept."""
    with _scratch(studio) as path:
        await _receive(request, path, MAX_PHOTO_BYTES)
        return await run_in_threadpool(studio.viewer.call, "look", studio.version(None).folder, path.read_bytes())


@api.post("/upload")
async def upload(
    studio: Own,
    request: Request,
    area: Area,
    name: str,
    label: str | None = None,
    edit: int | None = None,
    wrappers: int = 0,
) -> Any:
    is_zip, own = name.lower().endswith(".zip"), Upload(area, label, edit, wrappers)
    with _scratch(studio, ".zip" if is_zip else "") as path:
        await _receive(request, path, MAX_ZIP_BYTES if is_zip else MAX_PHOTO_BYTES)
        refused = await run_in_threadpool(own.receive, studio, path, name)
    return {"added": own.added, "refused": refused, "edit": own.edit}


@api.post("/photos/{action}")
def change_photos(
    studio: Own,
    action: Literal["label", "accept", "mark", "unmark", "images", "inbox", "checks", "discard", "restore"],
    ids: Annotated[list[str], Body(embed=True)],
    labels: Annotated[list[str], Body(embed=True)] = [],  # noqa: B006
) -> Any:
    """Photos that have moved since the page saw them, perhaps in another tab, are left alone and counted."""
    with _current(studio, 0):
        project, known = studio.project, _by_id(studio)
        found = [
            known[own]
            for own in dict.fromkeys(ids)
            if own in known and (known[own].area == "bin") == (action == "restore")
        ]
        suggestions = {photo.id: views.suggestion(studio, photo) for photo in found}
        found = [photo for photo in found if action != "accept" or suggestions[photo.id] is not None]
        listed = ", ".join(labels) or "no label"
        title = {
            "label": f"Labelled {{}} as {listed}",
            "accept": "Accepted the suggestions for {}",
            "mark": f"Added {listed} to {{}}",
            "unmark": f"Removed {listed} from {{}}",
            "discard": "Moved {} to the bin",
            "restore": "Restored {}",
            "images": "Moved {} back to learning",
        }.get(action, f"Moved {{}} to the {action}").replace("{}", counted_photos(len(found)), 1)
        with editing.editing(project, title) as edit:
            names = [editing.add_class(edit, own) for own in labels]
            for photo in found:
                area = "checks" if project.place_of(photo) == "checks" else "images"
                if action == "discard":
                    edit.discard(photo.path)
                elif action == "restore":
                    editing.restore(edit, photo)
                elif action in ("mark", "unmark"):
                    editing.mark(edit, photo, area, names, action == "mark", suggestions[photo.id] or [])
                elif action in ("label", "accept"):
                    editing.place(edit, photo, area, names if action == "label" else suggestions[photo.id])
                else:
                    editing.place(edit, photo, action, None)
    return {"title": title, "edit": edit.id, "skipped": len(set(ids)) - len(found)}


@api.post("/classes/{action}")
def change_class(
    studio: Own,
    action: Literal["add", "rename", "retire"],
    name: Annotated[str, Body(embed=True)],
    to: Annotated[str, Body(embed=True)] = "",
    absent: Annotated[bool, Body(embed=True)] = True,
) -> Any:
    with _current(studio, 0):
        classes = [own["name"] for own in views.state(studio)["classes"]]
        require(action == "add" or name in classes, "That class is gone. It may have been changed in another tab")
        require(action != "add" or name.strip() not in studio.project.classes, "There already is a class of that name")
        titles = {"add": f"Added {name}", "retire": f"Retired {name}"}
        title = titles.get(action) or (f"Merged {name} into {to}" if to in classes else f"Renamed {name} to {to}")
        with editing.editing(studio.project, printable(title)) as edit:
            edit.set("normal", studio.normal)
            if action == "add":
                editing.add_class(edit, name, absent)
            elif action == "rename":
                editing.rename_class(edit, name, to)
            else:
                editing.retire_class(edit, name)
    return {"title": printable(title), "edit": edit.id}


@api.post("/kind")
def choose_kind(studio: Own, kind: Annotated[Literal["single", "multi_label", "normal"], Body(embed=True)]) -> Any:
    with _current(studio, 0), editing.editing(studio.project, "Chose the kind of model") as edit:
        require(views.state(studio)["can_choose_kind"], "The kind cannot change once there are photos")
        if studio.normal:
            edit.folder(f"images/{studio.normal}", exists=False)
        edit.set("kind", kind)
        edit.set("normal", editing.add_class(edit, "good") if kind == "normal" else None)
    return {"edit": edit.id}


@api.get("/history")
def history(studio: Own) -> Any:
    with studio.project.lock:
        return views.history(studio)


@api.post("/undo")
def undo(studio: Own, edit: Annotated[int, Body(embed=True)]) -> Any:
    with _current(studio, 0):
        done = editing.undo(studio.project, edit)
    return {"title": "Undone", "skipped": done.skipped}


@api.post("/learn")
def learn(studio: Own, afresh: Annotated[bool, Body(embed=True)] = False) -> None:
    with _current(studio, 0):
        studio.learn(afresh)


@api.post("/review")
def review(studio: Own) -> None:
    with _current(studio, 0):
        studio.review_labels()


@api.post("/cancel")
def cancel(studio: Own) -> None:
    with studio.project.lock:
        studio.cancel()


@api.get("/versions")
def versions(studio: Own) -> Any:
    with _current(studio):
        return studio.memo("versions", lambda: views.versions(studio), uses_answers=True)


@api.get("/compare")
def compare(studio: Own, first: str, second: str) -> Any:
    with _current(studio):
        return views.comparison(studio, studio.version(first), studio.version(second))


@api.post("/versions/{action}")
def change_version(
    studio: Own, action: Literal["use", "take_back", "export"], name: Annotated[str, Body(embed=True)]
) -> Any:
    with _current(studio, 0):
        project, version = studio.project, studio.version(name)
        if action == "export":
            return studio.export(version)
        if action == "use":
            with editing.editing(project, title := f"Put {name} to use") as edit:
                edit.set("in_use", name)
            return {"title": title, "edit": edit.id}
        require(not studio.job or studio.job.status != "running", "Wait for the work that is running, or cancel it")
        require(version.own_tasks(studio.versions).start, f"{name} was learnt from nothing, so use another version")
        added = version.added_images(studio.versions)
        found = [photo for photo in studio.photos_in("images") if photo.key in added]
        require(found, f"None of the photos that {name} added is still in a class")
        with editing.editing(
            project, title := f"Moved the {counted_photos(len(found))} of {name} to the inbox"
        ) as edit:
            for photo in found:
                editing.place(edit, photo, "inbox", None)
        studio.learn()
    return {"title": title, "edit": edit.id}


@api.get("/export")
def download(studio: Own, name: str) -> Response:
    path = studio.export_path(studio.version(name))
    require(path.exists(), "Export this version first")
    return FileResponse(path, filename=f"{studio.project.root.name}-{name}.zip")
