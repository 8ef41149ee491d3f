"""Carry into an export the source's tensors that are not trained: a frozen vision tower, or multi-token prediction."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import torch.nn.functional as F
from torch import Tensor

from megalign.errors import UserError
from megalign.hf.architecture import LM_HEAD, SCORE_HEAD
from megalign.hf.checkpoint import CONFIG, HfCheckpoint
from megalign.hf.config import is_multimodal, language_model_config, text_section
from megalign.hf.families import is_vision
from megalign.hf.files import language_model_json, update_json
from megalign.hf.stored import Naming, StoredTensor, group_parts
from megalign.platform import stall

UNUSED_FILE = "megalign_unused_tensors.json"
"""The file of a run's checkpoint that lists these tensors. The checkpoint does not hold their values."""
MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")
"""The keys under which a config may count its multi-token-prediction (MTP) layers."""


def find_unused(checkpoint: HfCheckpoint) -> dict[str, StoredTensor | None]:
    """Fetch each stored tensor that the model does not use, by its name in the files. None means a missing file."""
    stored = checkpoint.stored_config
    is_cut = checkpoint.config.num_hidden_layers < language_model_config(stored).num_hidden_layers
    if is_cut or checkpoint.exports_language_model_alone:
        # The layers that `first_layers` has cut off are not wanted.
        return {}
    used = {checkpoint.naming.locate(name)[0] for name in (*checkpoint.architecture.shapes, LM_HEAD, SCORE_HEAD)}
    files = checkpoint.stored_tensors()
    groups = {name: parts for name, parts in sorted(group_parts(files).items()) if name not in used}
    paths = {}
    for file in {files[each] for parts in groups.values() for each in parts.values()}:
        with suppress(UserError):
            paths[file] = checkpoint.fetch(file)
    unused: dict[str, StoredTensor | None] = dict.fromkeys(groups)
    for name, parts in groups.items():
        if all(files[each] in paths for each in parts.values()):
            located = {part: (paths[files[each]], each) for part, each in parts.items()}
            unused[name] = StoredTensor(located, checkpoint.quantization)
    return unused


def with_unused_listed(files: Mapping[str, bytes], names: Iterable[str]) -> dict[str, bytes]:
    """Add `UNUSED_FILE` to a model's files, if it has unused tensors or its config suggests that it has."""
    names = list(names)
    return dict(files) | ({UNUSED_FILE: json.dumps(names).encode()} if names or _mtp_keys(files) else {})


def expects_unused(files: Mapping[str, bytes]) -> bool:
    """Return whether an export needs tensors from the source. Checkpoints of earlier versions do not list them."""
    return bool(json.loads(files[UNUSED_FILE]) if UNUSED_FILE in files else _mtp_keys(files))


def carry_unused(
    weights: Iterable[tuple[str, Tensor]],
    files: Mapping[str, bytes],
    unused: Mapping[str, StoredTensor | None] | None,
    source: HfCheckpoint | None = None,
) -> tuple[Iterable[tuple[str, Tensor]], dict[str, bytes]]:
    """Return an export's weights, named as in the files of `source` and followed by the unused tensors, and its files.

    `unused` is the result of `find_unused`, or None if the source is gone. If the tensors cannot be read, a warning
    says so. The export is then the language model alone, and its config no longer counts any MTP layers.
    """
    exported = {name: content for name, content in files.items() if name != UNUSED_FILE}
    config = json.loads(files[CONFIG])
    found = {name: tensor for name, tensor in (unused or {}).items() if tensor and tensor.exists()}
    is_complete = unused is not None and len(found) == len(unused)
    if alone := is_multimodal(config) and not is_complete:
        exported[CONFIG] = language_model_json(files[CONFIG])
        config = json.loads(exported[CONFIG])
        weights = (each for each in weights if not is_vision(each[0]))
    keeps_naming = source and source.is_multimodal == is_multimodal(config)
    weights = (source.naming if source and keeps_naming else Naming.plain(config["model_type"])).to_stored(weights)
    if is_complete:
        return _followed_by_unused(weights, found, text_section(config).get("vocab_size", 0)), exported
    if expects_unused(files):
        keys, names = _mtp_keys(exported), json.loads(files.get(UNUSED_FILE, b"[]"))
        update_json(exported, CONFIG, dict.fromkeys(keys, 0))
        lacks = f"{len(names)} of its tensors, such as {names[0]}" if names else "its multi-token-prediction layers"
        outcome = f"lacks {lacks}. Training does not use them"
        if alone:
            outcome = f"is the language model alone, without any training of the vision tower, and lacks {lacks}"
        if keys:
            outcome += f", and the config now has {keys[0]}=0"
        print(
            f"warning: the model that the run started from cannot be read, so the export {outcome}. To include them, "
            "export a checkpoint with --model, which says where that model is",
            flush=True,
        )
    return weights, exported


def _mtp_keys(files: Mapping[str, bytes]) -> list[str]:
    config = json.loads(files[CONFIG])
    return [key for key in MTP_KEYS if config.get(key)]


def _followed_by_unused(
    weights: Iterable[tuple[str, Tensor]], tensors: Mapping[str, StoredTensor], vocabulary: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield `weights`, and then the `tensors` that are not among them, as a vision tower's are if it has learnt."""
    remaining = dict(tensors)
    for name, tensor in weights:
        remaining.pop(name, None)
        yield name, tensor
        del tensor
    for name, stored in remaining.items():
        stall.heartbeat()
        if not stored.has_values:
            continue
        tensor = stored.read().bfloat16().contiguous() if len(stored.parts) > 1 else stored.read()
        # An MTP layer may have its own embedding and head, which need a row for each token that the run has added.
        if name.endswith(("embed_tokens.weight", "shared_head.head.weight")) and len(tensor) < vocabulary:
            tensor = F.pad(tensor, (0, 0, 0, vocabulary - len(tensor)))
        yield name, tensor
