"""Choose the attention kernels that can run a model on this device."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import torch

from megalign.errors import UserError
from megalign.hf.architecture import Architecture
from megalign.platform.device import CUDA, dtype_of
from megalign.platform.packages import MIN_CUDNN_FRONTEND, has_cudnn_attention

DISPLAY_NAMES = {
    "cpu": "PyTorch's flash attention for the CPU",
    "tiled": "tiled matrix multiplications",
    "flex": "FlexAttention",
    "flash": "flash attention 2",
    "flash3": "flash attention 3",
    "cudnn": "cuDNN's attention",
}


@dataclass(frozen=True)
class AttentionChoice:
    """The attention kernels that a model uses."""

    tree: Literal["cpu", "tiled", "flex"]
    """The kernel that can run any microbatch."""
    unshared: Literal["flash", "flash3", "cudnn"] | None = None
    """A faster kernel for the microbatches that share no prefix."""

    def describe(self) -> str:
        if self.unshared:
            return f"{DISPLAY_NAMES[self.unshared]}, and {DISPLAY_NAMES[self.tree]} for shared prefixes"
        return DISPLAY_NAMES[self.tree]


def unsupported_reason(kernel: str, model: Architecture, precision: str, cp: int) -> str | None:
    """Return the reason why `flex`, `flash` or `cudnn` cannot run this model on this device, or None if it can."""
    widths = [width for each in model.attentions for width in (each.head_dim, each.value_head_dim)]
    is_varlen, is_cudnn = kernel != "flex", kernel == "cudnn"
    if not CUDA or torch.cuda.get_device_capability() < (8, 0):
        return "it needs an Ampere or later GPU"
    obstacles = {
        "it needs heads that are 16 to 256 wide, in multiples of 8": any(
            width % 8 or not 16 <= width <= 256 for width in widths
        ),
        "it does not run in fp32": is_varlen and dtype_of(precision) == torch.float32,
        "it has no soft cap and no attention sinks": is_varlen and (model.sinks or model.attention_cap is not None),
        "it needs values that are no wider than the keys": is_varlen and model.value_head_dim > model.head_dim,
        "it does not run under context parallelism": is_varlen and cp > 1,
        "it needs a Hopper or later GPU": is_cudnn and torch.cuda.get_device_capability() < (9, 0),
        "it needs heads that are at most 128 wide": is_cudnn and max(widths, default=0) > 128,
        f"it needs nvidia-cudnn-frontend {MIN_CUDNN_FRONTEND} or later": is_cudnn and not has_cudnn_attention(),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def choose_attention(requested: str, model: Architecture, precision: str, cp: int) -> AttentionChoice:
    """Resolve `requested`, the value of `kernels.attention`. Raise a `UserError` if that kernel cannot run."""

    def can_run(kernel: str) -> bool:
        return not unsupported_reason(kernel, model, precision, cp)

    if requested not in ("auto", "tiled") and (reason := unsupported_reason(requested, model, precision, cp)):
        raise UserError(f"kernels.attention={requested} cannot run this model here: {reason}")
    if requested == "auto" and not CUDA:
        cpu_flash_fits = not model.sinks and model.attention_cap is None and model.value_head_dim <= model.head_dim
        return AttentionChoice("cpu" if cpu_flash_fits else "tiled")
    if requested == "tiled" or (requested == "auto" and (dtype_of(precision) == torch.float32 or not can_run("flex"))):
        return AttentionChoice("tiled")
    if requested == "cudnn":
        return AttentionChoice("flex", "cudnn")
    if requested == "flex" or not can_run("flash"):
        return AttentionChoice("flex")
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    if is_hopper and find_spec("flash_attn_interface"):
        return AttentionChoice("flex", "flash3")
    # Flash attention 2 does not use Hopper's matrix instructions, so FlexAttention is faster there.
    return AttentionChoice("flex") if is_hopper and requested == "auto" else AttentionChoice("flex", "flash")
