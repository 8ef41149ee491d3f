"""Quantise a trained model again, in the format in which the model that it started from was published."""

import json
from collections.abc import Iterator

import torch
from torch import Tensor

from megalign.errors import UserError
from megalign.hf.checkpoint import CONFIG, MODELOPT_FILE, HfCheckpoint
from megalign.hf.config import QUANTIZATION_CONFIG, text_section
from megalign.hf.files import config_files, update_json
from megalign.hf.quantized import quantize_like
from megalign.hf.unused_tensors import find_unused


def in_format_of(
    original: HfCheckpoint, trained: HfCheckpoint
) -> tuple[Iterator[tuple[str, Tensor]], dict[str, bytes]]:
    """Return the weights and the other files of `trained`, with each tensor quantised as `original` has it."""
    if (
        trained.scalar_head
        or trained.is_multimodal != original.is_multimodal
        or trained.files.keys() != original.files.keys()
    ):
        raise UserError(f"--quantize source needs a model with the same tensors as {original.name}")
    unused = find_unused(original)
    if missing := [name for name, tensor in unused.items() if tensor is None]:
        raise UserError(f"model {original.name} lacks the file that holds {missing[0]}")
    stored = {original.naming.locate(name)[0]: tensor for name, tensor in original.files.items()}
    stored |= {name: tensor for name, tensor in unused.items() if tensor}
    # A model may have been published with a multimodal config, but without the tensors of its vision tower.
    tower_names = original.vision.shapes if original.vision else ()
    has_tower = any(original.naming.locate(name)[0] in unused for name in tower_names)

    def changed() -> Iterator[tuple[str, Tensor]]:
        yield from ((name, trained.tensor(name)) for name in trained.files)
        if has_tower:
            for (name, after), (_, before) in zip(trained.vision_tensors(), original.vision_tensors(), strict=True):
                if not torch.equal(after, before.to(after.dtype)):
                    yield name, after

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, weight in original.naming.to_stored(changed()):
            like = stored[name]
            unused.pop(name, None)
            parts = quantize_like(weight, like.read_parts(), like.quantization)
            yield from ((like.parts[part][1], tensor.contiguous()) for part, tensor in parts.items())
        for tensor in filter(None, unused.values()):
            yield from ((tensor.parts[part][1], content) for part, content in tensor.read_parts().items())

    files = config_files(trained, trained.config.dtype or torch.bfloat16)
    config, source_config = json.loads(files[CONFIG]), original.stored_config
    for section, source in [(config, source_config), (text_section(config), text_section(source_config))]:
        if QUANTIZATION_CONFIG in source:
            section[QUANTIZATION_CONFIG] = source[QUANTIZATION_CONFIG]
    update_json(files, CONFIG, config)
    if (original.folder / MODELOPT_FILE).is_file():
        files[MODELOPT_FILE] = (original.folder / MODELOPT_FILE).read_bytes()
    return weights(), files
