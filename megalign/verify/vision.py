"""The vision-language model with which `verify` compares a step that has images."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForImageTextToText

from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.config import wrapper_prefixes
from megalign.hf.families import renamed
from megalign.hf.files import CHANGEABLE_KEYS


def with_tower(language_model: Any, checkpoint: HfCheckpoint) -> Any:
    """Return the checkpoint's vision-language model, which shares its other parameters with `language_model`."""
    config = copy.deepcopy(checkpoint.require_vision().config)
    # The run may have cut the layers, or added tokens.
    for key in CHANGEABLE_KEYS:
        if hasattr(config.text_config, key) and hasattr(checkpoint.config, key):
            setattr(config.text_config, key, getattr(checkpoint.config, key))
    config.tie_word_embeddings = checkpoint.config.tie_word_embeddings
    with init_empty_weights(include_buffers=False):
        model = AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, **checkpoint.architecture.reference_kernels
        )
    prefixes = wrapper_prefixes(checkpoint.stored_config)
    weights = {renamed(name, prefixes): each for name, each in language_model.state_dict(keep_vars=True).items()}
    model.load_state_dict(weights | {name: each.float() for name, each in checkpoint.vision_tensors()}, assign=True)
    return model.eval()
