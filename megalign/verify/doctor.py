"""The trials of `megalign doctor`: a collective, and one training step of a tiny model with each kernel."""

import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from megalign.bridge.settings import Kernels, Parallel
from megalign.data.sample import Sample
from megalign.engine.loss import Loss
from megalign.errors import MegalignError, first_line
from megalign.hf.checkpoint import HfCheckpoint
from megalign.modeling.attention.selection import unsupported_reason
from megalign.platform import ranks
from megalign.platform.device import CUDA, device, resolve_precision
from megalign.platform.kernels import MODULES, unavailable_reason
from megalign.platform.launch import run_on_ranks
from megalign.training.job import count_ranks
from megalign.verify.compare import TOLERANCES

# One dense layer and one of experts. Every token uses all the experts, so rounding cannot change the routing.
MODEL = {"model_type": "qwen3_moe", "vocab_size": 512, "num_hidden_layers": 2, "mlp_only_layers": [0]}
MODEL |= {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
MODEL |= {"head_dim": 64, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROWS = [[*range(1, 60), *range(start, start + 30)] for start in (100, 200)]
"""Two token sequences that share a prefix."""


@dataclass(frozen=True)
class DoctorCheck:
    name: str
    outcome: str
    failed: bool = False
    required: bool = False
    """Whether a run with the default settings depends on it."""


def run_checks() -> list[DoctorCheck]:
    """Run every trial on all the devices at hand."""
    logging.disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL), experts_implementation="eager")
    loss = model(torch.tensor(ROWS), labels=torch.tensor(ROWS)).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    with tempfile.TemporaryDirectory(prefix="megalign-") as folder:
        model.save_pretrained(folder)
        return run_on_ranks(count_ranks(Parallel()), _on_each_rank, folder, loss.item(), norm.item())


def _optional_kernels(folder: str) -> dict[str, dict[str, Any] | str]:
    """Map each optional kernel's key to the engine's arguments that select it, or to why it cannot run here."""
    model, choices = HfCheckpoint.open(folder).architecture, dict[str, dict[str, Any] | str]()
    for kernel in ("flex", "flash", "cudnn"):
        arguments = {"kernels": Kernels(attention=kernel), "share_prefixes": kernel == "flex"}
        choices[f"kernels.attention={kernel}"] = unsupported_reason(kernel, model, "auto", 1) or arguments
    for package in MODULES:
        only = Kernels.model_validate({name: name == package for name in MODULES})
        choices[f"kernels.{package}"] = unavailable_reason(package) or {"kernels": only}
    choices["kernels.grouped_gemm"] = {"kernels": Kernels(transformer_engine=False, grouped_gemm=True)}
    if not CUDA:
        choices["kernels.onednn"] = {"kernels": Kernels(onednn=True)}
    elif torch.cuda.get_device_capability() >= (8, 9):
        choices["precision=fp8"] = unavailable_reason("transformer_engine") or {"precision": "fp8"}
    return choices


def _step(folder: str, loss: float, norm: float, precision: Any = "auto", **arguments: Any) -> None:
    """Take one step, and raise an error unless it has the `loss` and the gradient `norm` of `transformers`."""
    from megalign.engine.engine import Engine

    engine = Engine.from_pretrained(folder, precision=precision, microbatch_tokens=1024, **arguments)
    group = [Sample(row, [index > 0 for index in range(len(row))]) for row in ROWS]
    step_loss = engine.forward_backward([group], lambda out, batch: Loss(batch.token_mean(-out.logprobs)))["loss"]
    limits = TOLERANCES[resolve_precision(precision)]
    for name, actual, expected, limit in [
        ("loss", step_loss, loss, limits.loss),
        ("norm", engine.step(), norm, limits.norm),
    ]:
        if not abs(actual / expected - 1) <= limit:
            raise MegalignError(f"the {name} is {actual:.6g}, and transformers gives {expected:.6g}")


def _on_each_rank(folder: str, loss: float, norm: float) -> list[DoctorCheck]:
    ranks.connect()
    count, total = ranks.world_size(), torch.ones(2**20, device=device())
    dist.all_reduce(total)
    wrong = bool((total != count).any())
    outcome = "FAILED: the sum is wrong" if wrong else f"works on {count} {'rank' if count == 1 else 'ranks'}"
    trials = [DoctorCheck("all-reduce", outcome, wrong, required=True)]
    choices: dict[str, dict[str, Any] | str] = {"training step": {}, **_optional_kernels(folder)}
    for name, arguments in choices.items():
        if isinstance(arguments, str):
            trials.append(DoctorCheck(name, arguments))
            continue
        try:
            _step(folder, loss, norm, **arguments)
        except Exception as error:
            # The other ranks may be waiting inside a collective, so only a lone rank can continue.
            if count > 1:
                raise MegalignError(f"{name} failed on rank {ranks.rank()}: {first_line(error)}") from error
            trials.append(DoctorCheck(name, f"FAILED: {first_line(error)}", failed=True, required=not arguments))
        else:
            trials.append(DoctorCheck(name, "works, and matches transformers"))
    return trials
