"""`nhlora serve` on loopback, against real clients."""

import base64
import http.client
import io
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest
import uvicorn
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from nhlora_hf import Classifier
from nhlora_hf.cli.main import main
from nhlora_hf.serving import requests
from nhlora_hf.serving.app import Service
from tests.review.test_browser import CHROMIUM
from tests.support import tiny

JSON = {"Content-Type": "application/json"}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


PHOTOS = [png(image) for name in ("red 0", "red 2") for image in tiny.images(name, 4, "test")]
STRANGE = png(Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).point(lambda level: 255 * (level > 60)))


def ask(port, path="/", body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        reply = connection.getresponse()
        content, is_json = reply.read(), reply.headers["Content-Type"] == "application/json"
    return SimpleNamespace(status=reply.status, headers=reply.headers, body=json.loads(content) if is_json else content)


def metrics(port):
    families = text_string_to_metric_families(ask(port, "/metrics").body.decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serving(*words):
    """The command itself, on a thread. Yields its port and its `Service`."""
    seen, run, app = SimpleNamespace(server=None), uvicorn.Server.run, Service.app

    def watched(server, sockets):
        seen.host, seen.port = sockets[0].getsockname()
        seen.server = server
        run(server, sockets)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", watched)
        patch.setattr(Service, "app", lambda service: setattr(seen, "service", service) or app(service))
        thread = threading.Thread(target=main, args=[["serve", *map(str, words), "--port", "0"]], daemon=True)
        thread.start()
        until(lambda: (seen.server and seen.server.started) or not thread.is_alive())
    assert seen.host == "127.0.0.1"
    try:
        yield seen.port, seen.service
    finally:
        seen.server.should_exit = True
        thread.join(30)


def form(content, **fields):
    parts = [f'--x\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n'.encode() for k, v in fields.items()]
    parts += [b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + content + b"\r\n--x--\r\n"]
    return b"".join(parts), {"Content-Type": "multipart/form-data; boundary=x"}


def assert_answers(reply, prediction):
    assert [(each["label"], each["score"]) for each in reply] == [
        (label, pytest.approx(score, abs=1e-4)) for label, score in prediction.top
    ]


def test_every_form_of_request_gets_predicts_answer_and_is_counted(run):
    classifier = Classifier.load(run)
    (five,), (two,) = (classifier.predict(PHOTOS[:1], top_k=k) for k in (5, 2))
    with serving(run) as (port, _):
        client = InferenceClient(f"http://127.0.0.1:{port}")
        assert_answers(client.image_classification(PHOTOS[0]), five)
        assert_answers(client.image_classification(PHOTOS[0], top_k=2), two)
        assert_answers(ask(port, "/", *form(PHOTOS[0], top_k=2)).body, two)
        reply = ask(port, "/?top_k=2", PHOTOS[0])
        assert_answers(reply.body, two)
        assert float(reply.headers["X-Novelty"]) == pytest.approx(two.novelty, abs=1e-3)

        known, strange = (each.label is None for each in classifier.predict([PHOTOS[0], STRANGE], reject=True))
        assert strange and ask(port, "/?reject=true", STRANGE).body == []
        assert len(ask(port, "/?reject_rate=0", STRANGE).body) == 5
        counted = metrics(port)
        assert counted["nhlora_request_seconds_count",] == counted["nhlora_requests_total", "200"] == 6
        assert counted["nhlora_predictions_total", two.label] >= 4
        assert counted["nhlora_rejected_share",] == pytest.approx((2 + 4 * known) / 6)
        assert all(ask(port, path).status == 200 for path in ask(port, "/openapi.json").body["paths"])


def test_bad_requests_get_a_reason_and_the_server_goes_on(run, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PHOTOS[0])
    encoded = base64.b64encode(PHOTOS[0]).decode()
    monkeypatch.setattr(requests, "UPLOAD_SECONDS", 0.5)
    with serving(run, "--max_body_mb", 0.01, "--max_megapixels", 0.01) as (port, _):
        bodies = [{"inputs": str(tmp_path / "a.png")}, {"inputs": f"http://127.0.0.1:{port}/health"}, {"inputs": 3}]
        bodies += [[], [[]] * 99, {"inputs": encoded, "parameters": 7}]
        bodies += [{"inputs": encoded, "parameters": p} for p in ({"top_k": 0}, {"reject": []}, {"topk": 1})]
        bad = [("/", json.dumps(body), JSON) for body in bodies] + [("/", b"{", JSON), ("/", b""), ("/", b"text")]
        bad += [("/", PHOTOS[0][:200]), ("/?reject_rate=nan", PHOTOS[0]), ("/?top_k=x", PHOTOS[0])]
        bad += [("/", b"--x--\r\n", form(b"")[1]), ("/", b"junk", form(b"")[1])]
        for request in bad:
            reply = ask(port, *request)
            assert reply.status == 400 and reply.body["error"], request
        assert "pixels" in ask(port, "/", png(Image.new("1", (101, 100)))).body["error"]
        assert ask(port, "/", b"", {"Content-Length": "999999999"}).status == 413
        assert ask(port, "/", iter([bytes(10_001)])).status == 413
        assert ask(port, "/", b"x", {"Content-Length": "9"}).status == 408
        assert ask(port, "/", PHOTOS[0]).status == 200 and metrics(port)["nhlora_requests_in_flight",] == 0


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses_at_once(run):
    with serving(run, "--max_queue", 5) as (port, service), ThreadPoolExecutor(5) as pool, ExitStack() as release:
        model, gate, sizes = service.versions.current.model, threading.Event(), []
        score, model.score = model.score, lambda pixels: sizes.append(len(pixels)) or (gate.wait() and score(pixels))
        release.callback(gate.set)
        replies = [pool.submit(ask, port, "/?top_k=1", PHOTOS[0])]
        until(lambda: sizes)
        replies += [pool.submit(ask, port, "/?top_k=1", photo) for photo in PHOTOS[1:5]]
        until(lambda: len(service._batcher._queue) == 4)
        assert ask(port, "/", PHOTOS[0]).status == 503 and ask(port, "/health").status == 200
        gate.set()
        for reply, expected in zip(replies, Classifier.load(run).predict(PHOTOS[:5]), strict=True):
            assert_answers(reply.result().body, expected)
        assert sizes == [1, 4]


def test_no_request_is_dropped_across_two_reloads_and_a_bad_version(run, tmp_path):
    def point_at(folder):
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(tmp_path / "current")

    def client(index):
        while not stop.is_set():
            replies.append((index, ask(port, "/", PHOTOS[index])))
            time.sleep(0.02)

    broken = shutil.copytree(run / "task-003", tmp_path / "broken")
    shutil.copy(run / "task-001/adapter_model.safetensors", broken)
    point_at(run / "task-001")
    stop, replies, expected = threading.Event(), [], {}
    with serving(tmp_path / "current", "--reload_seconds", 0.05) as (port, _), ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, index) for index in range(8)]
        try:
            for number in (1, 2, 3):
                point_at(run / f"task-00{number}")
                until(lambda: ask(port, "/health").body["classes"] == 4 * number)  # noqa: B023
                version = ask(port, "/health").body["version"]
                expected[version] = Classifier.load(run / f"task-00{number}").predict(PHOTOS, top_k=5)
                point_at(broken)
                until(lambda: ask(port, "/health").body["reload_failed"])
                assert ask(port, "/", PHOTOS[0]).headers["X-Model-Version"] == version
        finally:
            stop.set()
        assert [each.result() for each in clients] and metrics(port)["nhlora_reloads_total", "served"] == 2
    assert {reply.headers["X-Model-Version"] for _, reply in replies} == set(expected)
    for index, reply in replies:
        assert_answers(reply.body, expected[reply.headers["X-Model-Version"]][index])


def test_a_token_guards_predictions_and_metrics(run):
    with serving(run, "--token", "open sesame") as (port, _):
        assert InferenceClient(f"http://127.0.0.1:{port}", token="open sesame").image_classification(PHOTOS[0])
        for header in ({}, {"Authorization": "Bearer \xe9"}, {"Authorization": "Basic open sesame"}):
            assert ask(port, "/", PHOTOS[0], header).status == 401
        assert (ask(port, "/metrics").status, ask(port, "/health").status) == (401, 200)


def test_what_cannot_be_served_is_said_in_one_line(run, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in cli("serve", run, "--port", taken.getsockname()[1]).err
    assert "token is empty" in cli("serve", run, "--token", "").err
    (tmp_path / "model.onnx").write_bytes(b"damaged")
    refused = cli("serve", tmp_path, "--port", 0)
    assert refused.status == 1 and "the export is damaged" in refused.err


@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
def test_a_browser_shows_the_answer_for_a_chosen_or_dropped_photo(run, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    classifier, markup = Classifier.load(run), "<img src=x onerror=alert(1)>"
    classifier.edit(rename={classifier.predict(PHOTOS[:1])[0].label: markup})
    classifier.save(tmp_path / "v1")
    with serving(tmp_path / "v1", "--token", "sesame") as (port, _), sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(f"http://127.0.0.1:{port}")
        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": PHOTOS[0]})
        page.fill("#token", "sesame")
        page.press("#token", "Tab")
        expect(page.locator("td").first).to_have_text(markup, timeout=30_000)
        carry = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'b')); return d }"
        page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(carry, list(STRANGE))})
        expect(page.locator("#status")).to_contain_text("Unlike every class", timeout=30_000)
        assert problems == [] and page.locator("img").count() == 1
