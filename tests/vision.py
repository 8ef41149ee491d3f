"""Tiny random vision-language checkpoints, pictures, and what plain transformers computes for them."""

import io
import json
import sys

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.models import BOS, EOS, EXPERTS, GATED_DELTA, ROPE_BY_LAYER, WINDOWS, mean_of, tiny_tokenizer

VISION_FAMILIES = ("idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")
SMOL_MARKERS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<video>"] + [
    f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)
]
QWEN_MARKERS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA_MARKERS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
IMAGE_TOKEN, VOCABULARY = 257, 267
TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS},
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}


def template(placeholder):
    return (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}"
        + placeholder
        + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def config_and_processor(family):
    """Each family has what sets it apart: tiles, DeepStack on two pipeline stages, or an image wider than a window."""
    tokenizer = tiny_tokenizer(adds_bos=False)
    if family in ("idefics3", "smolvlm"):
        tokenizer.add_tokens(SMOL_MARKERS, special_tokens=True)
        tokenizer.chat_template, name = template("<image>"), "Idefics3" if family == "idefics3" else "SmolVLM"
        images = getattr(hf, f"{name}ImageProcessor")(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        options = {"image_seq_len": 4} | ({"video_processor": hf.SmolVLMVideoProcessor()} if name == "SmolVLM" else {})
        config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP | {"image_size": 16}}
        config |= {"scale_factor": 2, "image_token_id": IMAGE_TOKEN, "pad_token_id": EOS}
    elif family == "gemma3":
        tokenizer.add_special_tokens({"extra_special_tokens": list(GEMMA_MARKERS.values())})
        tokenizer._set_model_specific_special_tokens(GEMMA_MARKERS)
        tokenizer.chat_template, name = template("<start_of_image>"), "Gemma3"
        images, options = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), {"image_seq_length": 16}
        text = TEXT | WINDOWS | {"rope_parameters": ROPE_BY_LAYER, "query_pre_attn_scalar": 16}
        config = {"text_config": text, "vision_config": SIGLIP | {"image_size": 32, "vision_use_head": False}}
        config |= {"mm_tokens_per_image": 16, "image_token_index": IMAGE_TOKEN}
        config |= {"boi_token_index": IMAGE_TOKEN + 1, "eoi_token_index": IMAGE_TOKEN + 2}
    else:
        tokenizer.add_tokens(QWEN_MARKERS, special_tokens=True)
        tokenizer.chat_template, name = template("<|vision_start|><|image_pad|><|vision_end|>"), "Qwen3VL"
        images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 64 * 20})
        options = {"video_processor": hf.Qwen3VLVideoProcessor()}
        rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        tower = QWEN_TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16}
        text = TEXT | (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 12} if "moe" in family else {})
        if family.startswith("qwen3_5"):
            rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
            text |= GATED_DELTA | ({"shared_expert_intermediate_size": 24} if "moe" in family else {})
        else:
            tower["deepstack_visual_indexes"] = [0, 1, 2]
        config = {"text_config": text | {"rope_parameters": rope}, "vision_config": tower}
        roles = ("image", "vision_start", "vision_end", "video")
        config |= {f"{role}_token_id": IMAGE_TOKEN + number for number, role in enumerate(roles)}
    processor = getattr(hf, f"{name}Processor")(
        image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options
    )
    return hf.AutoConfig.for_model(family, **json.loads(json.dumps(config))), processor


def save_tiny_vision(folder, family, seed=0):
    config, processor = config_and_processor(family)
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_tower_norm = "vis" in name and "norm" in name and name.endswith("weight")
            # Gemma's other norms multiply by 1 + weight.
            mean = 0.0 if family == "gemma3" else mean_of(family, name.replace("norm.bias", ""))
            parameter.normal_(1.0 if is_tower_norm else mean, 0.1)
    # Qwen's models are published with their experts stacked, as they are in a loaded model.
    model.save_pretrained(folder, save_original_format="moe" not in family)
    if family == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    processor.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    """Return the bytes of a PNG file of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def load_vision(folder):
    assert "megatron.core" not in sys.modules, "Megatron belongs in ranks of its own: this process must stay unpatched"
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **plainest)


def prompt_inputs(processor, parts, **options):
    """Return the processor's tensors for one user message, whose `parts` are texts and the bytes of pictures."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [PIL.Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return dict(processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt", **options))


def with_answer(inputs, answer):
    """Append the token ids `answer` to the result of `prompt_inputs`."""
    longer = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer], dtype=torch.long)], 1)}
    longer |= {name: F.pad(inputs[name], (0, len(answer))) for name in inputs if name.endswith("token_type_ids")}
    return {name: tensor for name, tensor in (inputs | longer).items() if name != "attention_mask"}


def answer_logprobs(model, inputs, answer):
    """Return the log-prob of each token of `answer` after the prompt that `prompt_inputs` gave."""
    logits = model(**with_answer(inputs, answer), use_cache=False).logits[0, -len(answer) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(answer), reduction="none")
