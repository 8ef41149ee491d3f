"""The settings that shape a Megatron model. This module imports no heavy package."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalign.errors import UserError
from megalign.settings import Settings, comma_separated


class Parallel(Settings):
    tp: PositiveInt = 1
    """Tensor-parallel size. It must divide the number of attention heads and the MLP's intermediate size."""
    pp: PositiveInt = 1
    """Pipeline-parallel size: any number of stages up to the number of layers."""
    vpp: PositiveInt = 1
    """Virtual pipeline size: the number of interleaved stages on each pipeline rank."""
    cp: PositiveInt = 1
    """Context-parallel size: the number of ranks that split a microbatch's tokens. Any number works."""
    ep: PositiveInt = 1
    """Expert-parallel size: the number of ranks that split a layer's experts. It adds no ranks, so it must divide
    `tp` x `cp` x `dp`, and also the number of experts."""
    dp: PositiveInt | None = None
    """Data-parallel size: the number of replicas. The default is the number of ranks or GPUs divided by `tp` x `pp`
    x `cp`; on a CPU without a launcher, it is the smallest that `ep` allows."""
    sequence: bool = True
    """Sequence parallelism: with `tp` above 1, also split norms and residuals along the tokens."""
    overlap: bool = True
    """Overlap the replicas' gradient reduction and parameter gathering with computation."""

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks in one data-parallel replica, which work on the same microbatch."""
        return self.tp * self.pp * self.cp

    @property
    def min_dp(self) -> int:
        """The smallest `dp` for which `ep` divides `tp * cp * dp`."""
        return self.ep // math.gcd(self.ep, self.tp * self.cp)

    @property
    def splits_sequence(self) -> bool:
        return self.sequence and self.tp > 1

    def for_world_size(self, ranks: int) -> "Parallel":
        """Return this layout with `dp` filled in, or raise a `UserError` unless it uses exactly `ranks` ranks."""
        dp = self.dp or max(1, ranks // self.ranks_per_replica)
        if self.ranks_per_replica * dp != ranks:
            if ranks % self.ranks_per_replica == 0:
                advice = f"set dp={ranks // self.ranks_per_replica}"
            else:
                advice = f"tp x pp x cp must divide {ranks}"
            raise UserError(
                f"parallel: tp={self.tp} x pp={self.pp} x cp={self.cp} x dp={dp} does not equal the {ranks} "
                f"available ranks; {advice}"
            )
        if dp % self.min_dp:
            raise UserError(f"parallel.ep={self.ep} must divide tp x cp x dp, which is {self.tp * self.cp * dp}")
        return self.model_copy(update={"dp": dp})

    def describe(self) -> str:
        optional = "".join(f" {key}={size}" for key in ("vpp", "cp", "ep") if (size := getattr(self, key)) > 1)
        return f"tp={self.tp} pp={self.pp} dp={self.dp}{optional}"


class Lora(Settings):
    rank: PositiveInt | None = None
    """The adapters' rank, which must be a multiple of `parallel.tp`. Setting it turns LoRA on; without it, all the
    weights are trained."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. The default is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout probability on an adapter's input."""
    targets: Annotated[tuple[str, ...], comma_separated] = ()
    """The modules that get an adapter (`target_modules` in `peft`), as a list or separated by commas, such as `q_proj`
    or `down_proj`. The default, or `all-linear`, is every projection outside the routed experts. `experts` adds
    those."""
    full: Annotated[tuple[str, ...], comma_separated] = ()
    """The modules to train in full beside the adapters (`modules_to_save` in `peft`): `embed_tokens`, `lm_head`, and
    any norm, such as `norm` or `input_layernorm`. With tied embeddings, either of the first two trains the shared
    matrix."""
    train_stop_tokens: bool = True
    """Add `lm_head` to `lora.full` if the token that ends a turn has an untrained row in it, as in many base models.
    Adapters alone cannot teach such a model to stop."""

    @model_validator(mode="after")
    def _needs_a_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.dropout or self.targets or self.full):
            raise ValueError("set lora.rank to turn LoRA on")
        return self


class Vision(Settings):
    train: Literal["none", "projector", "all"] = "none"
    """The part of a vision tower that learns: `none`, its `projector`, or `all` of it. That part is trained in full,
    also beside LoRA. See docs/images.md#training-the-vision-tower."""


FUSED_LINEAR_KERNELS = ("transformer_engine", "grouped_gemm", "gradient_accumulation_fusion", "apex")


class Kernels(Settings):
    attention: Literal["auto", "cudnn", "flash", "flex", "tiled"] = "auto"
    """The attention kernel on a GPU. `cudnn` and `flash` run the microbatches that share no prefix, and leave the
    others to `flex`, which is FlexAttention. `tiled` is plain matrix multiplications in fp32. See
    docs/parallelism.md#attention."""
    transformer_engine: bool | Literal["auto"] = "auto"
    """Use Transformer Engine's linear layers and grouped GEMMs; attention, norms and packing stay as they are. `auto`
    is true if it is installed, except in fp32, which it would round to TF32."""
    grouped_gemm: bool | Literal["auto"] = "auto"
    """Without Transformer Engine, run a rank's experts in one grouped GEMM of PyTorch's instead of one by one. `auto`
    is true on a GPU."""
    gradient_accumulation_fusion: bool | Literal["auto"] = "auto"
    """Add each linear layer's weight gradient to its fp32 sum inside the GEMM. `auto` is true on a GPU."""
    apex: bool | Literal["auto"] = "auto"
    """Use Apex's kernel for `kernels.gradient_accumulation_fusion` instead of PyTorch's. `auto` is true if its
    `fused_weight_gradient_mlp_cuda` is installed."""
    onednn: bool | Literal["auto"] = "auto"
    """On CPU in fp32, multiply matrices with oneDNN. `auto` is true on AMD's CPUs with AVX-512, where PyTorch's default
    is slower."""

    def unfused(self) -> "Kernels":
        """Return these settings with Megatron-Core's own unfused linear layers, which ModelOpt can quantise."""
        return self.model_copy(update=dict.fromkeys(FUSED_LINEAR_KERNELS, False))
