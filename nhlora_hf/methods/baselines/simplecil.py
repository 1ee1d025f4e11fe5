"""SimpleCIL (Zhou et al., 2023): the cosine to class means of the frozen backbone's features."""

from nhlora_hf.heads.token_heads import ClassMeans, TokenHead
from nhlora_hf.methods.base import Method


class SimpleCIL(Method):
    drifts = False

    def make_head(self) -> TokenHead:
        return ClassMeans(self.width)
