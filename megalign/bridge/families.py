"""Which Hugging Face models are computed exactly, and what a layout must divide in them."""

from transformers import PreTrainedConfig

from megalign.errors import UserError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# `dynamic` and `longrope` pick frequencies by the longest row in a batch, so a sample's result depends on the others.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

ARCHITECTURE_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
    "rms_norm_eps",
    "rope_parameters",
)


def unsupported_feature(config: PreTrainedConfig) -> str | None:
    """What, in a model of a supported family, megalign would not compute as `transformers` does."""
    rope = config.rope_parameters
    if config.architectures != [ARCHITECTURES[config.model_type]]:
        return f"it is a {', '.join(config.architectures or [])}, not a {ARCHITECTURES[config.model_type]}"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}, not silu"
    if rope["rope_type"] not in ROPE_TYPES:
        return f"its rope_type is {rope['rope_type']}, not one of {', '.join(ROPE_TYPES)}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "it sets partial_rotary_factor"
    for key in ("attention_bias", "mlp_bias"):
        # Qwen2 has biases whatever its config says, and Bridge maps them.
        if getattr(config, key, False) and config.model_type != "qwen2":
            return f"it sets {key}, and Megatron-Bridge does not map those biases"
    return None


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attention_windows(config: PreTrainedConfig) -> list[int | None]:
    """For each layer, how many tokens a query sees, itself included. None is all of them."""
    if config.model_type == "llama":
        return [None] * config.num_hidden_layers
    if config.model_type == "mistral":
        return [config.sliding_window] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def attention_cost(config: PreTrainedConfig) -> float:
    """The arithmetic of one query meeting one key, as a share of one token passing a layer's matrices."""
    queries, keys = (heads * head_width(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    return 2 * queries / (config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size))


def check_layout(config: PreTrainedConfig, tp: int, pp: int) -> None:
    heads, groups, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
    fitting = [size for size in range(1, groups + 1) if groups % size == config.intermediate_size % size == 0]
    if tp not in fitting:
        raise UserError(
            f"parallel.tp={tp} does not divide this model ({heads} attention heads in {groups} key-value groups, "
            f"MLP width {config.intermediate_size}); these would: {', '.join(map(str, fitting))}"
        )
    if pp > layers:
        raise UserError(f"parallel.pp={pp} is more than this model's {layers} layers; 1 to {layers} would do")


def stage_layers(layers: int, pp: int) -> list[int]:
    """Layers in each pipeline stage. The last stage, which also runs the head, never gets a spare one."""
    return [layers // pp + (stage < layers % pp) for stage in range(pp)]


def architecture_difference(first: PreTrainedConfig, second: PreTrainedConfig) -> str | None:
    """Why one model's layers cannot run the other's weights, if they cannot."""

    def describe(config: PreTrainedConfig) -> dict[str, object]:
        derived = {"head_dim": head_width(config), "sliding_window": attention_windows(config)}
        return {key: getattr(config, key) for key in ARCHITECTURE_KEYS} | derived

    ours, theirs = describe(first), describe(second)
    return next((f"{key} is {theirs[key]}, not {ours[key]}" for key in ours if ours[key] != theirs[key]), None)
