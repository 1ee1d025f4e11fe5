"""A compiled model in OpenVINO or ONNX Runtime. Neither imports torch.

The graph takes one image at a time, so no score depends on its batch. Several images run side by side instead.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nhlora_hf.handler import Model, Scored, allowed_threads, onnx_session

IMAGES_FOR_A_STREAM = 4  # in a batch, so that a stream seldom waits for the others to finish it
Graph = Callable[[np.ndarray], Mapping[str, np.ndarray]]


class Route(NamedTuple):
    """A runtime, and the precision of the backbone in it. In a request, either may be `auto`."""

    backend: str
    precision: str

    @classmethod
    def requested(cls, backend: str, precision: str | None = None) -> "Route":
        """Unless a precision is named, torch runs in float32, and any other backend chooses."""
        return cls(backend, precision or ("float32" if backend == "torch" else "auto"))

    def __str__(self) -> str:
        return f"{self.backend} in {self.precision}"


class RoutedModel(Model):
    """A model that knows how it runs."""

    route: Route
    can_reject = True
    has_rates = True  # whether it can reject at a rate that the user chooses

    def batch_size(self, pixels: np.ndarray) -> int:
        """How many images like this one [3, height, width] to score at once."""
        return 1


class CompiledModel(RoutedModel):
    """Runs the bytes that `compile_graph` gave."""

    def __init__(
        self, route: Route, compiled: bytes, classes: list[str], config: dict[str, Any], has_rates: bool
    ) -> None:
        self.route, self.classes, self.config, self.has_rates = route, classes, config, has_rates
        self._graph, self._streams = (_in_openvino if route.backend == "openvino" else _in_onnxruntime)(compiled)
        self._threads = ThreadPoolExecutor(self._streams)

    def batch_size(self, pixels: np.ndarray) -> int:
        return IMAGES_FOR_A_STREAM * self._streams

    def score(self, pixels: np.ndarray) -> list[Scored]:
        return [Scored.each(outputs)[0] for outputs in self._threads.map(self._graph, pixels[:, None])]


def compile_graph(backend: str, onnx: bytes) -> bytes:
    """From an ONNX model to what its runtime loads most quickly on this machine."""
    if backend != "openvino":
        return onnx
    core = import_openvino().Core()
    return core.compile_model(core.read_model(onnx), "CPU", _openvino_settings()).export_model().getvalue()


def _threads() -> int:
    """As many as torch would use, or 0 for all cores."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else allowed_threads()


def _in_onnxruntime(compiled: bytes) -> tuple[Graph, int]:
    session = onnx_session(compiled, _threads(), ("CPU",))
    names = [output.name for output in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(names, {"pixel_values": pixels}), strict=True)), 1


def _in_openvino(compiled: bytes) -> tuple[Graph, int]:
    openvino, own = import_openvino(), threading.local()
    model = openvino.Core().import_model(
        openvino.Tensor(np.frombuffer(compiled, np.uint8).copy()), "CPU", _openvino_settings()
    )
    names = [next(iter(output.names & set(Scored._fields)), "") for output in model.outputs]

    def run(pixels: np.ndarray) -> dict[str, np.ndarray]:
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        own.request.start_async(pixels)
        own.request.wait()
        return {name: tensor.data.copy() for name, tensor in zip(names, own.request.output_tensors, strict=True)}

    return run, model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")


def _openvino_settings() -> dict[str, Any]:
    return {
        # As the graph has it, so that the head stays in float32.
        "INFERENCE_PRECISION_HINT": import_openvino().Type.dynamic,
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_NUM_THREADS": _threads(),
        "ENABLE_CPU_PINNING": False,  # several processes would pin themselves to the same cores
    }


@cache
def import_openvino() -> Any:
    """OpenVINO without its model converter, which reports to Intel whenever it is imported."""
    converter = "openvino.tools.ovc"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(converter, None)
    try:
        import openvino
    finally:
        if modules[converter] is None:
            del modules[converter]
    return openvino
