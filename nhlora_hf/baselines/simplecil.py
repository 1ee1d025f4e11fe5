"""SimpleCIL (Zhou et al., 2023): the cosine to class means of the frozen backbone's features."""

from nhlora_hf.methods.heads import ClassMeans, Head
from nhlora_hf.methods.method import Method


class SimpleCIL(Method):
    drifts = False

    def make_head(self) -> Head:
        return ClassMeans(self.width)
