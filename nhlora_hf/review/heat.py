"""Heat maps: how much the likeliest class depends on each patch, or how unlike good images each patch is."""

import threading
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nhlora_hf.data.preprocessing import as_rgb, preprocess
from nhlora_hf.tuner.adapter import Adapter

SIDE = 512  # pixels, of the longer side
# Red, green, blue and opacity for low, middle and high heat. The page's key is drawn from the same values.
COLOURS = np.array([(20, 10, 50, 120), (235, 40, 40, 120), (255, 230, 40, 170)])


def heated(adapter: Adapter, processor: Any, image: Image.Image, side: int = SIDE) -> Image.Image:
    """The part of an image from `open_image` that the model sees, under its heat map."""
    pixels, seen = preprocess(processor, image), as_rgb(processor, image)
    if getattr(processor, "do_center_crop", False):
        cropped = processor([seen], do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"]
        seen = Image.fromarray(np.moveaxis(cropped[0], 0, -1).astype(np.uint8))
    if (normal := adapter.head.normal) is None:
        levels = heat_map(adapter, pixels).numpy()
        return overlaid(scaled(seen, side), levels, *np.quantile(levels, [0.5, 0.98]))
    with torch.no_grad():
        levels = adapter.model(pixel_values=pixels[None].to(adapter.device), output_features=True).heat[0].cpu().numpy()
    # On the scale of good images, so that a good one stays cold.
    usual = normal.usual_worst_heat()
    return overlaid(scaled(seen, side), levels, 0.8 * usual, max(1.5 * usual, levels.max()))


def overlaid(image: Image.Image, levels: np.ndarray, low: float, high: float) -> Image.Image:
    """`levels` [rows, columns] in colours from `low` to `high`, over the image."""
    shares = ((levels - low) / max(high - low, 1e-12)).clip(0, 1)
    channels = [np.interp(shares, [0, 0.5, 1], channel) for channel in COLOURS.T]
    layer = Image.fromarray(np.stack(channels, axis=2).astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
    return Image.composite(layer.convert("RGB"), image, layer)


def scaled(image: Image.Image, side: int) -> Image.Image:
    scale = side / max(image.size)
    return image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))


def heat_map(adapter: Adapter, pixel_values: Tensor) -> Tensor:
    """[rows, columns] for one image [3, H, W], on the CPU.

    After each block, a patch's distance from the mean patch, times the length of its gradient, bounds what the logit
    would lose if it were made plain. These add up over the blocks, so it does not matter where the head reads.
    """
    backbone, states, thread = adapter.backbone, list[Tensor](), threading.get_ident()

    def keep(block: torch.nn.Module, inputs: object, tokens: Tensor) -> None:
        if threading.get_ident() == thread:  # others may be predicting
            states.append(tokens)

    with ExitStack() as hooks, adapter.eval_no_grad(), torch.enable_grad():
        for block in backbone.blocks:
            hooks.enter_context(block.register_forward_hook(keep))
        pixels = pixel_values[None].to(adapter.device, copy=True).requires_grad_()
        logit = adapter.model(pixel_values=pixels).logits.max()
        gradients = torch.autograd.grad(logit, states, materialize_grads=True)
    tokens, slopes = (backbone.patches(torch.cat(own).detach().float(), pixels.shape[2]) for own in (states, gradients))
    heat = ((tokens - tokens.mean(dim=(1, 2), keepdim=True)).norm(dim=3) * slopes.norm(dim=3)).sum(dim=0).cpu()
    return heat + F.avg_pool2d(heat[None], 3, 1, 1, count_include_pad=False)[0]
