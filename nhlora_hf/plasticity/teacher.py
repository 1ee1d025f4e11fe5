"""The adapter as it was before this task."""

from torch import Tensor, no_grad

from nhlora_hf.tuner.adapter import Adapter


class Teacher:
    def __init__(self, adapter: Adapter, outputs: Tensor | None) -> None:
        """`outputs` [images, 1 + retention layers, d] spares the second pass when the images never vary."""
        self._source = adapter.teacher() if outputs is None else outputs

    @no_grad()
    def __call__(self, indices: Tensor, prefix: Tensor) -> tuple[Tensor, Tensor]:
        """The final class token, and those of the retention layers."""
        if isinstance(self._source, Tensor):
            outputs = self._source[indices]
            return outputs[:, 0], outputs[:, 1:]
        encoding = self._source.encode(prefix)
        return encoding.token, encoding.retained
