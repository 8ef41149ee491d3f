"""The supported Hugging Face model types, and the reason why each of some others is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Family:
    """The facts about a model type that only its `forward` code reveals, and its modules do not."""

    windows: Literal["none", "every layer", "by layer type"] = "none"
    """Which layers use the config's `sliding_window`. "by layer type" follows the config's `layer_types`."""
    offset_norms: bool = False
    """Whether norms multiply by `1 + weight`."""
    sigmoid_router: bool = False
    interleaved_rope: bool = False
    rope_in_windows_only: bool = False
    """Whether full-attention layers skip RoPE when the config has a sliding window."""
    interleaved_indexer_rope: bool = False
    weights_on_expert_inputs: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)
    """The usual beginning of a tensor's name, for each beginning that this family's files spell differently."""
    loaded_names: dict[str, str] = field(default_factory=dict)
    """The beginning of a name in the loaded model, for each usual beginning that differs there."""
    requires: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """The values that we implement for some config keys. Any other is refused, even where `transformers` ignores it."""


_DEEPSEEK_ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
_GATED_DELTA = Family(offset_norms=True, requires={"attn_output_gate": (True,), "hidden_act": ("silu",)})

FAMILIES = {
    "deepseek_v3": Family(sigmoid_router=True, requires=_DEEPSEEK_ROUTING),
    "deepseek_v32": Family(sigmoid_router=True, interleaved_rope=True, requires=_DEEPSEEK_ROUTING),
    "ernie4_5_moe": Family(interleaved_rope=True),
    "exaone4": Family("by layer type", rope_in_windows_only=True),
    "exaone_moe": Family("by layer type", sigmoid_router=True, rope_in_windows_only=True),
    "gemma": Family(offset_norms=True),
    "gemma2": Family("by layer type", offset_norms=True),
    "gemma3_text": Family("by layer type", offset_norms=True),
    "gemma4_text": Family(
        "by layer type", requires={"hidden_size_per_layer_input": (0,), "num_kv_shared_layers": (0,)}
    ),
    "glm4_moe": Family(sigmoid_router=True),
    "glm4_moe_lite": Family(sigmoid_router=True),
    "glm_moe_dsa": Family(
        sigmoid_router=True,
        interleaved_rope=True,
        interleaved_indexer_rope=True,
        requires=_DEEPSEEK_ROUTING | {"rope_interleave": (True,), "indexer_rope_interleave": (True,)},
    ),
    "gpt_oss": Family("by layer type"),
    "granite": Family(),
    "hy_v3": Family(sigmoid_router=True),
    "llama": Family(),
    "llama4_text": Family(
        "by layer type",
        sigmoid_router=True,
        interleaved_rope=True,
        weights_on_expert_inputs=True,
        requires={"num_experts_per_tok": (1,)},
    ),
    "minimax_m2": Family(sigmoid_router=True),
    "ministral3": Family("every layer"),
    "mistral": Family("every layer"),
    "mixtral": Family("every layer"),
    "nemotron_h": Family(
        sigmoid_router=True,
        renames={
            "backbone.embeddings.": "model.embed_tokens.",
            "backbone.norm_f.": "model.norm.",
            "backbone.": "model.",
        },
        loaded_names={"model.embed_tokens.": "model.embeddings.", "model.norm.": "model.norm_f."},
        requires=dict.fromkeys(("use_bias", "mamba_proj_bias", "attention_bias", "residual_in_fp32"), (False,))
        | {"moe_latent_size": (), "sliding_window": (), "mamba_hidden_act": ("silu",), "n_shared_experts": (1,)},
    ),
    "olmo2": Family(),
    "olmo3": Family("by layer type"),
    "olmoe": Family(),
    "phi3": Family("every layer", requires={"attention_bias": (False,)}),
    "qwen2": Family("by layer type"),
    "qwen2_moe": Family("by layer type"),
    "qwen3": Family("by layer type"),
    "qwen3_5_moe_text": _GATED_DELTA,
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_moe": Family("every layer"),
    "qwen3_next": _GATED_DELTA,
    "smollm3": Family("by layer type"),
}

ALIASES = {"kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
"""Model types that compute on text exactly what a supported family does."""
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "idefics3",
    "kimi_k25",
    "llama4",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
)
"""Model types that wrap a language model, whose config is under `text_config`."""


@dataclass(frozen=True)
class VisionFamily:
    """The facts about a vision-language model that its config does not give. Names are those of the loaded model."""

    modules: tuple[str, ...]
    """The modules of the vision tower: its encoder and its projector."""
    projector: str
    """The module that maps the encoder's outputs to the language model's hidden size."""
    language_model: str = "language_model"
    deepstack: bool = False
    """Whether the outputs of some of the encoder's layers are added to those of the language model's first layers."""
    default_rope_sections: tuple[int, int, int] | None = None
    """The default `mrope_section` of a model whose positions have three axes."""
    bidirectional: bool = False
    """Whether an image's tokens attend to each other in both directions."""


_SMOLVLM = VisionFamily(("model.vision_model", "model.connector"), "model.connector", language_model="text_model")
_QWEN3_VL = VisionFamily(
    ("model.visual",),
    "model.visual.merger",
    deepstack=True,
    default_rope_sections=(24, 20, 20),
)
_QWEN3_5 = VisionFamily(("model.visual",), "model.visual.merger", default_rope_sections=(11, 11, 10))

VISION_FAMILIES = {
    "gemma3": VisionFamily(
        ("model.vision_tower", "model.multi_modal_projector"), "model.multi_modal_projector", bidirectional=True
    ),
    "idefics3": _SMOLVLM,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "smolvlm": _SMOLVLM,
}
"""The multimodal model types that can be trained on images. The others are trained on text alone."""
VISION_MODULES = tuple(dict.fromkeys(f"{module}." for each in VISION_FAMILIES.values() for module in each.modules))


def is_vision(name: str) -> bool:
    """Return whether a tensor belongs to a vision tower, by its name in the loaded model."""
    return name.startswith(VISION_MODULES)


REFUSALS = {
    "beam": "its depth-scaled residuals are not implemented",
    "deepseek_v4": "its compressed attention is not implemented",
    "falcon_h1": "its layers that run attention and Mamba side by side are not implemented",
    "mimo_v2_flash": "its attention sinks, which only some layers have, are not implemented",
    "qwen4_exp_text": "its n-gram embeddings and its gated residuals are not implemented",
}


def refusal(model_type: object) -> str | None:
    """Return the reason why a model type is not supported, or None if it is."""
    if isinstance(model_type, str) and model_type in {*FAMILIES, *ALIASES, *MULTIMODAL}:
        return None
    return REFUSALS.get(str(model_type), f"that is none of {', '.join(sorted({*FAMILIES, *ALIASES, *MULTIMODAL}))}")


def renamed(name: str, beginnings: Mapping[str, str]) -> str:
    """Replace the first of `beginnings` that a tensor's name starts with by its value."""
    return next((new + name.removeprefix(old) for old, new in beginnings.items() if name.startswith(old)), name)
