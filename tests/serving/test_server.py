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
from unittest import mock

import pytest
import uvicorn
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from transformers import pipeline

from nhlora_hf import Classifier, push
from nhlora_hf.cli import serve
from nhlora_hf.cli.main import main
from nhlora_hf.handler import Parameters
from nhlora_hf.serving import app, requests, versions
from nhlora_hf.serving.app import Service
from tests.classifier.test_export import odd_files
from tests.support import tiny
from tests.support.processes import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
RELEASED = ROOT / "tests/released/format-2"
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
    seen, run, routes = SimpleNamespace(server=None), uvicorn.Server.run, Service.app

    def watched(server, sockets):
        seen.host, seen.port = sockets[0].getsockname()
        seen.server = server
        run(server, sockets)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", watched)
        patch.setattr(Service, "app", lambda service: setattr(seen, "service", service) or routes(service))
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


def test_predict_the_pipeline_and_the_server_decode_and_refuse_alike(adapter_copy, tmp_path):
    config = adapter_copy / "preprocessor_config.json"
    new = {"bit_depth": 12, "reduce_jpegs": True, "decoding": 2, "refuse_levels": ["clipped", "dark"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | new))
    files, piped = sorted(odd_files(tmp_path / "photos").iterdir()), pipeline("image-classification", str(adapter_copy))
    Image.new("I;16", (8, 8), 60_000).save(bright := tmp_path / "bright.png")
    with serving(adapter_copy) as (port, _):
        for file, expected in zip(files, Classifier.load(adapter_copy).predict(files, top_k=5), strict=True):
            assert_answers(ask(port, "/", file.read_bytes()).body, expected)
            assert_answers(piped(str(file)), expected)
        assert "clipped" in ask(port, "/", bright.read_bytes()).body["error"]
    with pytest.raises(ValueError, match="clipped"):
        piped(str(bright))


def test_base64_bodies_and_parameters_beside_inputs_are_obeyed():
    plain_pgm = b"P2 2 2 255 10 20 30 40 50 60 70 80 90 100 110 120"
    with serving(RELEASED / "export") as (port, _):
        expected, encoded = ask(port, "/?top_k=1", PHOTOS[0]).body, base64.b64encode(PHOTOS[0])
        for body in (encoded, base64.encodebytes(PHOTOS[0]), b"data:image/png;base64," + encoded):
            assert ask(port, "/?top_k=1", body).body == expected
        for more in ({"top_k": 1}, {"parameters": {"top_k": "1"}, "options": {"wait_for_model": True}}):
            assert ask(port, "/", json.dumps({"inputs": encoded.decode()} | more), JSON).body == expected
        assert len(expected) == 1 and ask(port, "/", plain_pgm).status == 200
        assert "base64" in ask(port, "/", encoded[:101]).body["error"]
        assert ask(port, "/", png(Image.new("1", (1, 70_000)))).status == 413


def test_heic_is_decoded_only_when_asked_for():
    photo = (ROOT / "tests/data/turned.heic").read_bytes()
    with serving(RELEASED / "export") as (port, _):
        assert "--heic" in ask(port, "/", photo).body["error"]
    with serving(RELEASED / "export", "--heic") as (port, _):
        assert ask(port, "/", photo).status == 200


def test_large_images_take_turns_and_abandoned_requests_are_dropped(monkeypatch):
    monkeypatch.setattr(requests, "LARGE_PIXELS", 16 * 16)
    large, gate, decoded = png(Image.new("RGB", (17, 17))), threading.Event(), []
    with serving(RELEASED / "export") as (port, service), ExitStack() as release:
        release.callback(gate.set)
        model = service.versions.current.model
        pixels = model.pixels

        def slow(image, *limits):
            if image == large:
                decoded.append(image)
                gate.wait()
            return pixels(image, *limits)

        model.pixels = slow
        clients = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(6)]
        for client in clients:
            client.request("POST", "/", large)
        until(lambda: decoded and service._held_bytes == 6 * len(large))
        assert ask(port, "/", PHOTOS[0]).status == 200 and len(decoded) == 1
        with monkeypatch.context() as patch:
            patch.setattr(app, "HELD_BODIES", 6.5 * len(large) / service.limits.body_bytes)
            assert ask(port, "/", large).status == 503
        for client in clients:
            client.close()
        until(lambda: service._in_flight == 1)
        gate.set()
        until(lambda: metrics(port).get(("nhlora_requests_total", "499")) == 6)
        assert len(decoded) == metrics(port)["nhlora_batch_size_sum",] == 1 and service._held_bytes == 0


def test_an_old_export_that_is_updated_in_place_is_served_only_when_whole(tmp_path):
    folder = shutil.copytree(RELEASED / "export", tmp_path / "served")
    with serving(folder, "--reload_seconds", 0.02) as (port, _):
        before = ask(port, "/", PHOTOS[0]).body
        names = json.loads((folder / "classes.json").read_bytes())
        (folder / "classes.json").write_text(json.dumps([f"new {name}" for name in names]))
        until(lambda: ask(port, "/health").body["status"] == "stale")
        assert "model.onnx" in ask(port, "/health").body["problem"] and ask(port, "/", PHOTOS[0]).body == before
        for name in ("model.onnx", "preprocessor_config.json"):
            shutil.copyfile(RELEASED / "export" / name, folder / name)
        until(lambda: ask(port, "/health").body["status"] == "ok")
        assert ask(port, "/", PHOTOS[0]).body[0]["label"] == f"new {before[0]['label']}"


@pytest.mark.parametrize("status", [401, 503])
def test_health_reports_a_failing_hub_and_the_server_updates_once_it_answers(run, hub, monkeypatch, status):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    push(run / "task-001", "someone/model")
    Classifier.load("someone/model")
    hub.refuse = lambda request: status
    with serving("someone/model", "--reload_seconds", 0, "--token", "sesame") as (port, service):
        service.versions.poll()
        public, own = (ask(port, "/health", None, given).body for given in ({}, {"Authorization": "Bearer sesame"}))
        assert public["status"] == "stale" and public["reload_failed"] and "someone" not in public["problem"]
        assert str(status) in own["problem"] and own["classes"] == 4
        hub.refuse = lambda request: None
        push(run / "task-002", "someone/model")
        for _ in range(2):
            service.versions.poll()
        assert ask(port, "/health").body.items() >= {"status": "ok", "classes": 8, "problem": None}.items()


def test_an_export_is_served_from_the_hub(hub):
    push(RELEASED / "export", "someone/export")
    expected = serve.EndpointHandler(RELEASED / "export")({"inputs": PHOTOS[0]})
    with serving("someone/export") as (port, _):
        assert ask(port, "/", PHOTOS[0]).body == expected


def test_a_version_that_failed_to_load_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "RETRY_SECONDS", 0)
    model = serve.EndpointHandler(RELEASED / "export")
    load = mock.Mock(side_effect=[model, OSError("the base model is out of reach"), model])
    served = versions.Versions(lambda: (tmp_path, None), load, Parameters())
    (tmp_path / "new").touch()
    seen = [served.poll() or (served.problem, served.reloads) for _ in range(3)]
    assert seen == [(None, 0), ("the base model is out of reach", 0), (None, 1)]


def test_an_open_address_needs_a_token_or_a_flag(cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", mock.Mock(side_effect=OSError("not bound in a test")))
    for host in ("0.0.0.0", ""):
        assert "or pass --no_token" in cli("serve", RELEASED / "export", "--host", host).err
    for words in (["--no_token"], ["--token", "sesame"]):
        assert "not bound in a test" in cli("serve", RELEASED / "export", "--host", "0.0.0.0", *words).err
    assert "contradicts" in cli("serve", RELEASED / "export", "--no_token", "--token", "sesame").err


def test_bad_requests_get_a_reason_and_the_server_goes_on(run, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PHOTOS[0])
    encoded = base64.b64encode(PHOTOS[0]).decode()
    monkeypatch.setattr(requests, "UPLOAD_SECONDS", 0.5)
    with serving(run, "--max_body_mb", 0.01, "--max_megapixels", 0.01) as (port, _):
        bodies = [{"inputs": str(tmp_path / "a.png")}, {"inputs": f"http://127.0.0.1:{port}/health"}, {"inputs": 3}]
        bodies += [[], [[]] * 99, {"inputs": encoded, "parameters": 7}]
        bodies += [{"inputs": encoded, "parameters": p} for p in ({"top_k": 0}, {"reject": []}, {"topk": 1})]
        bodies += [{"inputs": encoded, "topk": 1}, {"inputs": encoded, "top_k": 1, "parameters": {"top_k": 2}}]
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
    with serving(tmp_path / "v1", "--token", "sesame €") as (port, _), sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(f"http://127.0.0.1:{port}")
        photo, status = {"name": "a.png", "mimeType": "image/png", "buffer": PHOTOS[0]}, page.get_by_role("status")
        page.set_input_files("#file", photo)
        page.fill("#token", "wrong €")
        page.press("#token", "Enter")
        expect(status).to_contain_text("That token is wrong", timeout=30_000)
        page.fill("#token", "sesame €")
        page.get_by_role("button", name="Use token").click()
        expect(page.locator("td").first).to_have_text(markup, timeout=30_000)
        expect(page.locator("#novelty")).to_contain_text("more unusual than")
        assert page.input_value("#file") == ""  # a browser fires no change for the file that is already chosen
        with page.expect_response(lambda response: response.request.method == "POST"):
            page.set_input_files("#file", photo)
        carry = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'b')); return d }"
        page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(carry, list(STRANGE))})
        nearest = classifier.predict([STRANGE])[0].label
        expect(status).to_have_text(f"Unlike every class. The nearest is {nearest}.", timeout=30_000)
        assert problems == [] and page.locator("img").count() == 1
