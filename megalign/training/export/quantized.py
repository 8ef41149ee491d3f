"""Quantise a Hugging Face folder with ModelOpt, calibrating and measuring it on the user's rows."""

import io
import json
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils.logging import disable_progress_bar

from megalign.bridge.export import atomic_folder, write_files
from megalign.bridge.layout import check_blocks
from megalign.bridge.quantize_settings import (
    MODELOPT_CONFIGS,
    RANGES_FILE,
    InputRanges,
    QuantizationFormat,
    input_range_key,
)
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import load_datasets
from megalign.data.groups import RowEncoder
from megalign.data.sample import Group, Sample, flatten_branches, flatten_groups
from megalign.data.settings import Data, RowKind
from megalign.errors import UserError
from megalign.hf.architecture import is_expert
from megalign.hf.checkpoint import CONFIG, HfCheckpoint
from megalign.hf.files import config_files, update_json
from megalign.hf.heads import classifier_class
from megalign.hf.settings import RewardHead
from megalign.platform.device import gpu_count
from megalign.platform.patches import modelopt

SERVER_NOTES = dict.fromkeys(
    ("int8", "int8_weights"), "\nwarning: vLLM does not load ModelOpt's INT8 formats; for vLLM, use fp8 or nvfp4"
)


@dataclass(frozen=True)
class QuantizationRows:
    """The rows that calibrate the quantisers, and those on which the loss is measured."""

    calibration: Sequence[Group]
    measured: Sequence[Group]
    source: str
    """A description of where the measured rows come from."""

    @classmethod
    def read(cls, model: HfCheckpoint, data: Data, seed: int, prompts: bool, count: int) -> Self:
        row_kind: RowKind = "prompt" if prompts else "pair" if model.reward_head else "anything"
        model, config = replace(model, template_kwargs=data.template_kwargs), model.config
        stops = None if model.reward_head else [*model.turn_ends, *model.declared_stop_tokens()]
        encoder = ChatEncoder.for_data(model.tokenizer(), data, stops)
        max_length = data.max_length or config.max_position_embeddings
        row_encoder = RowEncoder(
            data, encoder, row_kind, max_length, config.vocab_size, reward_model=bool(model.reward_head)
        )
        train, evals = load_datasets(row_encoder, seed)
        held_out = next(iter(evals.values()), train)
        source = f"held-out rows of {held_out.path}" if evals else f"calibration rows of {train.path}"
        return cls(train.evenly_spaced(count), held_out.evenly_spaced(count), source)


def check_quantizable(model: HfCheckpoint, format: QuantizationFormat) -> None:
    check_blocks(model.architecture, format, tp=1)
    if model.is_multimodal or model.quantization:
        raise UserError(f"--quantize {format} is not implemented for a model that is multimodal or already quantised")
    if model.reward_head and (model.reward_head != RewardHead() or not classifier_class(model.config.model_type)):
        raise UserError("--quantize needs a model that transformers can run alone, which this reward model is not")


def write_quantized(
    source: HfCheckpoint, folder: Path, format: QuantizationFormat, rows: QuantizationRows
) -> tuple[float, float]:
    """Calibrate and write the quantised model. Return the loss before and after quantisation."""
    stored = InputRanges.from_folder(source.folder, format)
    disable_progress_bar()
    auto_class = AutoModelForSequenceClassification if source.reward_head else AutoModelForCausalLM
    kernels, placement = source.architecture.reference_kernels, "auto" if gpu_count() else None
    model = auto_class.from_pretrained(
        source.folder, dtype="auto", device_map=placement, use_safetensors=True, **kernels
    )
    files, before = config_files(source, model.dtype), _loss(model, rows.measured)
    with _quietly():
        from modelopt.torch.export import export_hf_checkpoint
        from modelopt.torch.quantization import calibrate

        modelopt.add_quantizers(model, MODELOPT_CONFIGS[format])
        calibrate(model, "max", lambda model: _loss(model, rows.calibration[:1] if stored else rows.calibration))
        _share_scales(model, stored)
        after = _loss(model, rows.measured)
        with atomic_folder(folder) as partial:
            export_hf_checkpoint(model, export_dir=partial)
            # ModelOpt has written the config in the format of the installed `transformers`.
            quantization = json.loads((partial / CONFIG).read_bytes())["quantization_config"]
            update_json(files, CONFIG, {"quantization_config": quantization})
            write_files(partial, files)
            (partial / RANGES_FILE).unlink(missing_ok=True)
    return before, after


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence ModelOpt, which reports each of its stages."""
    logging.getLogger("modelopt").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


def _share_scales(model: Any, stored: InputRanges | None) -> None:
    """Set the scales as in training: weights that a server fuses share one, and inputs keep their stored ranges."""
    fused = defaultdict(list)
    for name, module in model.named_modules():
        if not (key := input_range_key(name)) or not getattr(module, "is_enabled", False):
            continue
        if stored and name.endswith("input_quantizer"):
            if key not in stored.inputs:
                raise UserError(f"{RANGES_FILE} has no range for {key}: it belongs to another model")
            module.amax = torch.tensor(stored.inputs[key], device=model.device)
        elif name.endswith("weight_quantizer") and module.axis is None and not is_expert(name):
            fused[key].append(module)
    for quantizers in fused.values():
        largest = max(quantizer.amax for quantizer in quantizers).clone()
        for quantizer in quantizers:
            quantizer.amax = largest


@torch.no_grad()
def _loss(model: Any, groups: Sequence[Group]) -> float:
    """Return the mean loss over a reward model's pairs, or else over the scored tokens (for prompts, all tokens)."""

    def logits(sample: Sample, **options: Any) -> torch.Tensor:
        tokens = torch.tensor(sample.tokens[None], device=model.device).long()
        return model(tokens, use_cache=False, **options).logits[0].float()

    if hasattr(model, "score"):
        return -sum(float(F.logsigmoid(logits(chosen) - logits(rejected))) for chosen, rejected in groups) / len(groups)
    total = count = 0.0
    for sample in flatten_branches(flatten_groups(groups)):
        positions = torch.tensor(sample.mask).nonzero()[:, 0] if sample.scored else torch.arange(1, len(sample.tokens))
        predictions = logits(sample, logits_to_keep=positions - 1)
        targets = torch.tensor(sample.tokens)[positions].to(predictions.device, torch.long)
        total += float(F.cross_entropy(predictions, targets, reduction="sum"))
        count += len(positions)
    return total / max(count, 1)
