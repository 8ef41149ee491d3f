"""Find the language model's config in a `config.json`, which may describe a multimodal or a quantised model."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from megalign.hf.families import ALIASES, MULTIMODAL, VISION_FAMILIES

TEXT_CONFIG, QUANTIZATION_CONFIG = "text_config", "quantization_config"


def is_multimodal(stored: Mapping[str, Any]) -> bool:
    """Return whether a parsed `config.json` wraps its language model in another model."""
    return stored.get("model_type") in MULTIMODAL


def text_section(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a parsed `config.json` that has the language model's keys."""
    return stored.setdefault(TEXT_CONFIG, {}) if is_multimodal(stored) else stored


def quantization_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `quantization_config` of a parsed `config.json`, which is empty if the weights are not quantised."""
    return stored.get(QUANTIZATION_CONFIG) or (stored.get(TEXT_CONFIG) or {}).get(QUANTIZATION_CONFIG) or {}


def without_quantization(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a parsed `config.json` that describes the dequantised model."""
    plain = copy.deepcopy(dict(stored))
    for section in (plain, text_section(plain)):
        section.pop(QUANTIZATION_CONFIG, None)
    return plain


def language_model_config(stored: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the config of the dequantised language model alone, under the model type of its family."""
    settings = json.loads(json.dumps(without_quantization(stored)), object_hook=_decode_infinity)
    if is_multimodal(settings):
        wrapper = AutoConfig.for_model(**settings)
        is_classifier = any(name.endswith("Classification") for name in wrapper.architectures or [])
        eos = settings.get("eos_token_id") or wrapper.text_config.eos_token_id
        settings = wrapper.text_config.to_dict() | {"eos_token_id": eos}
        # The wrapper's own class is kept only so that it is refused.
        settings["architectures"] = wrapper.architectures if is_classifier else None
        # Llama 4's language model has the head. In the other wrappers, the wrapper has it.
        if wrapper.model_type != "llama4":
            settings["tie_word_embeddings"] = wrapper.tie_word_embeddings
    if settings["model_type"].startswith("qwen3_vl"):
        # On text, the three axes of a position are equal, so this family's multimodal RoPE is plain RoPE.
        rope = {key: value for key, value in settings["rope_parameters"].items() if not key.startswith("mrope")}
        settings |= {"rope_parameters": rope} | ({"norm_topk_prob": True} if "moe" in settings["model_type"] else {})
    return AutoConfig.for_model(
        **settings | {"model_type": ALIASES.get(settings["model_type"], settings["model_type"])}
    )


def _decode_infinity(value: dict[str, Any]) -> Any:
    """Read `{"__float__": "Infinity"}`, which is how `transformers` writes a number that JSON lacks."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def wrapper_prefixes(stored: Mapping[str, Any]) -> dict[str, str]:
    """Map the beginnings of the language model's names to those that they have in the loaded multimodal model."""
    if stored.get("model_type") == "llama4":
        return {"": "language_model."}
    if family := VISION_FAMILIES.get(stored["model_type"]):
        return {f"{module}.": f"{module}." for module in family.modules} | {"model.": f"model.{family.language_model}."}
    return {"model.": "model.language_model."} if is_multimodal(stored) else {}
