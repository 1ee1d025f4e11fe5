"""The exported model, against `predict`."""

import base64
import io
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import InferenceClient
from PIL import ExifTags, Image
from transformers import Dinov2Model, ViTImageProcessorPil

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.data.transforms import centre_crop_processor
from nhlora_hf.handler import EXPORT_FILES, EndpointHandler, pixel_values, read_manifest
from nhlora_hf.serving import export
from nhlora_hf.tuner import layer
from nhlora_hf.tuner.adapter import Adapter
from tests.data.test_decoding import linear_profile, png16
from tests.support import tiny
from tests.support.processes import ROOT, succeed
from tests.tuner.test_layer import crowded

WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'peft', 'nhlora_hf']))\n"


def odd_files(folder):
    """Each is another picture to whoever reads it naively."""
    folder.mkdir()
    photo, turned = tiny.images("red 5", 1)[0].resize((50, 31)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    photo.rotate(90, expand=True).save(folder / "turned.jpg", exif=turned)
    photo.resize((400, 300)).save(folder / "large.jpg")
    Image.merge("RGBA", [*photo.split(), Image.linear_gradient("L").resize(photo.size)]).save(folder / "clear.png")
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 16).save(folder / "deep.png")
    photo.save(folder / "profile.png", icc_profile=linear_profile(b"RGB "))
    (folder / "deep colour.png").write_bytes(png16(np.asarray(photo).astype(np.uint16) * 16))
    return folder


def assert_never_mixed(served, tmp_path):
    """Any one file of another version is noticed, also against an export of the first release."""
    released = ROOT / "tests/released/format-2/export"
    model = onnx.load(served / "model.onnx")
    model.doc_string = "another version"
    config = json.loads((served / "preprocessor_config.json").read_bytes())
    others = [
        (served, "classes.json", json.dumps(json.loads((served / "classes.json").read_bytes())[::-1]).encode()),
        (served, "preprocessor_config.json", json.dumps(config | {"bit_depth": 16}).encode()),
        (served, "preprocessor_config.json", (released / "preprocessor_config.json").read_bytes()),
        (served, "model.onnx", model.SerializeToString()),
        (released, "preprocessor_config.json", json.dumps(config).encode()),
    ]
    for number, (folder, name, content) in enumerate(others):
        mixed = shutil.copytree(folder, tmp_path / f"mixed-{number}")
        (mixed / name).write_bytes(content)
        for read in (EndpointHandler, read_manifest):
            with pytest.raises(ValueError, match="different exports"):
                read(mixed)
    assert read_manifest(released) == {}


@pytest.mark.parametrize(("own", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_when_the_runtime_is_imported_unless_the_user_chose(tmp_path, own, expected):
    shutil.copytree(ROOT / "tests/released/format-2/export", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "nhlora_hf/handler.py", tmp_path)
    (tmp_path / "onnxruntime.py").write_text("import os; raise SystemExit(os.environ.get('ORT_DISABLE_TELEMETRY'))")
    env = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")} | own
    done = subprocess.run([sys.executable, tmp_path / "handler.py", "a.png"], env=env, capture_output=True, text=True)
    assert done.stderr.strip() == expected


def test_the_handler_gives_predicts_answers_without_torch(adapter_copy, cli, tmp_path):
    config = adapter_copy / "preprocessor_config.json"
    more = {"decoding": 2, "refuse_levels": ["clipped", "dark"], "_name_or_path": str(tmp_path)}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bit_depth": 12, "reduce_jpegs": True} | more))
    assert cli("export", adapter_copy, "--output_dir", tmp_path / "served", "--reject_rate", 0.5).status == 0
    photos = tiny.write_folder(odd_files(tmp_path / "photos"), ["red 0", "blue 1"], 3, "test")
    program = WITHOUT_TORCH + "import runpy; runpy.run_path('served/handler.py', run_name='__main__')"
    printed = succeed(sys.executable, "-c", program, photos, "--reject_rate", 0.1, cwd=tmp_path)
    expected = cli("predict", adapter_copy, photos, "--json", "--reject_rate", 0.1).out
    found, wanted = ({line["path"]: line for line in map(json.loads, out.splitlines())} for out in (printed, expected))
    assert len(found) == 12 and found == {path: pytest.approx(line, abs=1e-3) for path, line in wanted.items()}

    handler, content = EndpointHandler(tmp_path / "served"), (photos / "clear.png").read_bytes()
    answer = wanted[str(photos / "clear.png")]
    for inputs in (content, base64.b64encode(content).decode(), Image.open(io.BytesIO(content))):
        reply = handler({"inputs": inputs, "parameters": {"top_k": 2}})
        assert len(reply) == 2 and reply[0]["score"] == pytest.approx(answer["score"], abs=1e-3)
    with pytest.raises(ValueError, match=r"base64|not an image"):
        handler({"inputs": str(photos / "clear.png")})
    # As Inference Endpoints' toolkit calls it.
    as_text = {"top_k": "1", "reject_rate": "0.0", "reject": "false"}
    assert len(handler({"inputs": Image.open(photos / "large.jpg").convert("RGB"), "parameters": as_text})) == 1
    with pytest.raises(ValueError, match="clipped when it was converted"):
        handler({"inputs": Image.open(photos / "deep.png").convert("RGB")})

    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    pixels = tiny.pixels(["red 0", "blue 1", "green 0"], 8).numpy()
    rejected, novelty = session.run(["rejected", "novelty"], {"pixel_values": pixels})
    assert session.get_modelmeta().custom_metadata_map["reject_rate"] == "0.5"
    assert rejected.tolist() == (novelty > 0.5).tolist() and 8 <= rejected.sum() < 24

    written = {path.name: path.read_bytes() for path in (tmp_path / "served").iterdir()}
    assert set(written) == set(EXPORT_FILES)
    assert written["handler.py"] == (ROOT / "nhlora_hf/handler.py").read_bytes()
    for local in (ROOT, sys.prefix, tmp_path.parent, "site-packages"):
        assert not [name for name, content in written.items() if str(local).encode() in content]
    assert len(read_manifest(tmp_path / "served")["image_counts"]["classes"]) == 12
    assert_never_mixed(tmp_path / "served", tmp_path)
    again = cli("export", adapter_copy, "--output_dir", tmp_path / "served")
    assert again.status == 1 and "never overwritten" in again.err

    (tmp_path / "served/handler.py").write_text("raise SystemExit('the server runs no code from a folder')")
    program = "import sys; sys.modules['torch'] = None; from nhlora_hf.cli.main import main; main()"
    words = [sys.executable, "-c", program, "serve", tmp_path / "served", "--port", "0"]
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            best = InferenceClient(server.stdout.readline().split()[-1]).image_classification(content)[0]
        finally:
            server.terminate()
    assert (best.label, best.score) == (reply[0]["label"], pytest.approx(reply[0]["score"]))


@pytest.mark.parametrize(("method", "kind"), [("nhlora", Dinov2Model), ("nhlora_paper", tiny.ViTModel)])
def test_a_large_bank_at_another_image_size_exports_with_its_rejections(tmp_path, monkeypatch, method, kind):
    monkeypatch.setattr(layer, "GATHER_COST", 0)
    # Five patches a side: positions are interpolated, and the head's grid does not divide them.
    model, processor = crowded(tiny.backbone(kind), method), ViTImageProcessorPil(size={"height": 20, "width": 20})
    pixels = torch.randn(7, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, head = model(pixel_values=pixels).logits, Adapter(model).head
        head.thresholds.fill_(expected.amax(dim=1).sort().values[2:4].mean() / head.scale)
    Classifier(model, processor).export(tmp_path / "served")
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    for batch in (1, 7):
        logits, rejected = session.run(["logits", "rejected"], {"pixel_values": pixels[:batch].numpy()})
        np.testing.assert_allclose(logits, expected[:batch], atol=1e-4)
    assert rejected.tolist() == head.rejects(expected).tolist() and rejected.sum() == 3


@pytest.mark.parametrize("size", [(45, 70), (71, 44), (16, 16), (5, 200)])
def test_the_handler_crops_as_transformers_does(size):
    processor, image = centre_crop_processor(16), tiny.images("red 0", 1)[0].resize(size)
    found = pixel_values(json.loads(processor.to_json_string()), image)
    np.testing.assert_allclose(found, preprocess(processor, image), atol=1e-6)


def test_an_int8_export_checks_itself_and_ignores_the_rest_of_the_batch(run, cli, tmp_path, monkeypatch):
    photos, served = tiny.write_folder(tmp_path / "photos", tiny.names("red"), 5, "test"), tmp_path / "served"
    words = ["export", run, "--output_dir", served, "--precision", "int8"]
    assert "give some images as --check_on, or pass --force" in cli(*words).err
    monkeypatch.setattr(export, "GOOD_AGREEMENT", 1.01)  # which no model passes
    outcome = cli(*words, "--check_on", photos, "--force")
    files, handler = sorted(photos.rglob("*.png")), EndpointHandler(served)
    labels = [handler({"inputs": file.read_bytes()})[0]["label"] for file in files]
    same = sum(label == exact.label for label, exact in zip(labels, Classifier.load(run).predict(files), strict=True))
    assert f"({same} of 20 labels as in float32)" in outcome.out and same >= 17

    pixels = np.stack([handler.pixels(file.read_bytes()) for file in files[:2]])
    pixels[1] *= 50
    alone, together = handler.score(pixels[:1])[0].logits, handler.score(pixels)[0].logits
    np.testing.assert_allclose(alone, together, atol=1e-4)
    graph = onnx.load(served / "model.onnx").graph
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 3 * 6 - 1  # the last keys are folded in
    assert not [t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and t.dims == [32, 64]]


def test_an_export_that_changes_labels_is_refused(run):
    classifier, pixels = Classifier.load(run), tiny.pixels(["red 0"], 3)
    exact = classifier._scorer()
    *right, last = exact.score(pixels.numpy())
    wrong = SimpleNamespace(
        classes=exact.classes, config=exact.config, score=lambda _: [*right, last._replace(logits=-last.logits)]
    )
    with pytest.raises(NHLoraError, match=r"label of 1 of 3 images.*--force"):
        export._compare(exact, wrong, [pixels.numpy()], force=False)


def test_what_cannot_be_exported_leaves_no_folder(base, run, tmp_path, monkeypatch):
    with pytest.raises(NHLoraError, match="no class"):
        Classifier.create(base).export(tmp_path / "served")
    monkeypatch.setattr(export, "MAX_BYTES", 1000)
    with pytest.raises(NHLoraError, match="limited to 1,000"):
        Classifier.load(run / "task-001").export(tmp_path / "served")
    assert not any(tmp_path.iterdir())
