"""The files of an export other than its weights: the source's own, changed only where the run changed the model.

`save_pretrained` would rewrite them in the format of the installed `transformers`. Older versions and other tools
misread that format. For example, they miss `rope_theta` once it has moved into `rope_parameters`.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megalign.errors import explain_read_errors
from megalign.hf.checkpoint import CONFIG, GENERATION_CONFIG, PER_LAYER_KEYS, REWARD_HEAD_KEY, HfCheckpoint
from megalign.hf.config import (
    QUANTIZATION_CONFIG,
    is_multimodal,
    language_model_config,
    text_section,
    without_quantization,
)
from megalign.hf.families import ALIASES
from megalign.hf.heads import classifier_class

TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_PATTERNS = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
ESSENTIAL_PATTERNS = (
    *(GENERATION_CONFIG, "tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "*processor_config.json", *TEMPLATE_PATTERNS),
)
"""The files that a model needs in order to run. They are kept whatever their size."""
WEIGHT_SUFFIXES = {
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib", ".distcp", ".nemo", ".npy", ".npz"),
    *(".h5", ".keras", ".msgpack", ".ot", ".gguf", ".ggml", ".onnx", ".onnx_data", ".tflite", ".mlmodel"),
}
CODE_SUFFIXES = {".py", ".pyc", ".so", ".sh", ".ipynb"}
OUTDATED_PATTERNS = (".*", "*.index.json", "adapter_config.json", "hf_quant_config.json", "megalign_*.json")
"""Hidden files, and those that describe the source's weights and would be wrong for the trained ones."""
MAX_OTHER_BYTES = 128 * 2**20
"""The most that the remaining files may take together, since every checkpoint holds a copy of them."""
CHANGEABLE_KEYS = (
    *("architectures", "vocab_size", "tie_word_embeddings", "pad_token_id"),
    *("num_hidden_layers", *PER_LAYER_KEYS),
)
"""The keys of a config that `HfCheckpoint` may change after reading it."""


def config_files(source: HfCheckpoint, dtype: torch.dtype) -> dict[str, bytes]:
    """Return the contents of all of a model's files except its weights, keyed by relative path."""
    with explain_read_errors(source.folder):
        files = _kept_files(source) | {CONFIG: source.config_text}
        if source.exports_language_model_alone:
            # `transformers` has no classifier for most multimodal models.
            files[CONFIG] = language_model_json(source.config_text)
        _update_config(files, source, dtype)
        if not source.trust_remote_code:
            # This key names the code that has been left out.
            for name in files.keys() & {CONFIG, TOKENIZER_CONFIG}:
                update_json(files, name, {"auto_map": None})
        if source.has_undeclared_stop_tokens():
            ids = {key: getattr(source.config, key, None) for key in ("bos_token_id", "pad_token_id")}
            changes = {"eos_token_id": source.stop_tokens(), "_from_model_config": None}
            update_json(files, GENERATION_CONFIG, changes if GENERATION_CONFIG in files else ids | changes)
        if source.added:
            _add_tokens(files, source.tokenizer())
        if source.template:
            _replace_template(files, source.tokenizer())
    return files


def update_json(files: dict[str, bytes], name: str, changes: Mapping[str, Any]) -> None:
    """Set keys in one of `files`, and remove those whose new value is None. An unchanged file keeps its bytes."""
    stored = json.loads(files.get(name, b"{}"))
    if changed := {key: value for key, value in changes.items() if stored.get(key) != value}:
        updated = {key: value for key, value in (stored | changed).items() if value is not None or key not in changed}
        files[name] = (json.dumps(updated, indent=2, ensure_ascii=False) + "\n").encode()


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _kept_files(source: HfCheckpoint) -> dict[str, bytes]:
    """Read the source's files, except weights and code. Code is kept if the user has chosen to trust it."""
    folder = source.folder
    left_out = WEIGHT_SUFFIXES | (CODE_SUFFIXES - {".py"} if source.trust_remote_code else CODE_SUFFIXES)
    paths = [path for path in [*folder.glob("*"), *folder.glob(TEMPLATE_PATTERNS[-1])] if path.is_file()]
    # The hub's cache is made of links. Any other link could put one of the user's private files into the export.
    is_cached = folder.resolve().parent.name == "snapshots"
    files, room = {}, MAX_OTHER_BYTES
    for path in sorted(paths, key=lambda path: (path.stat().st_size, path)):
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() in left_out or _matches(name, OUTDATED_PATTERNS):
            continue
        if _matches(name, ESSENTIAL_PATTERNS):
            files[name] = path.read_bytes()
        elif path.stat().st_size <= room and (is_cached or not path.is_symlink()) and os.access(path, os.R_OK):
            files[name] = path.read_bytes()
            room -= len(files[name])
    return files


def language_model_json(config_text: bytes) -> bytes:
    """Return the `config.json` of a multimodal model's language model alone."""
    config = language_model_config(json.loads(config_text))
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    return config.to_json_string().encode()


def _update_config(files: dict[str, bytes], source: HfCheckpoint, dtype: torch.dtype) -> None:
    """Record in `config.json` what the run has changed. A multimodal model has most of that in its `text_config`."""
    stored = without_quantization(json.loads(files[CONFIG]))
    changes = _config_changes(source, stored)
    if is_multimodal(stored):
        changes.pop("architectures", None)
        text_section(stored).update({key: value for key, value in changes.items() if value is not None})
        changes = {key: value for key, value in changes.items() if key == "tie_word_embeddings"}
        if source.architecture.scalar_head:
            changes |= _as_classifier(stored["model_type"])
    elif stored["model_type"] in ALIASES and not source.trust_remote_code:
        # `transformers` knows this type only through the model's own code, which is left out.
        changes["model_type"] = source.config.model_type
    # Every version of `transformers` reads `torch_dtype`, and only recent ones read `dtype`.
    for section in (stored, text_section(stored)):
        dtype_keys = [key for key in ("torch_dtype", "dtype") if key in section] or ["torch_dtype"]
        section |= dict.fromkeys(dtype_keys, str(dtype).removeprefix("torch."))
    update_json(files, CONFIG, {QUANTIZATION_CONFIG: None} | stored | changes)


def _config_changes(source: HfCheckpoint, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of the language model's config that differ from those in `stored`, a parsed `config.json`."""
    config, original = source.config, language_model_config(stored)
    changes = {
        key: getattr(config, key)
        for key in CHANGEABLE_KEYS
        if getattr(config, key, None) != getattr(original, key, None)
    }
    if source.architecture.scalar_head:
        changes |= _as_classifier(config.model_type, set_labels=original.num_labels != 1)
    return changes | {REWARD_HEAD_KEY: source.reward_head.model_dump(mode="json") if source.reward_head else None}


def _as_classifier(model_type: str, set_labels: bool = True) -> dict[str, Any]:
    """Return the keys that make a config that of a sequence classifier with one label."""
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "num_labels": None} if set_labels else {}
    return {"architectures": [classifier_class(model_type) or f"{model_type}ForSequenceClassification"], **labels}


def _add_tokens(files: dict[str, bytes], tokenizer: PreTrainedTokenizerBase) -> None:
    """List the tokenizer's added tokens in each file from which some version of `transformers` reads them."""
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    tokens = {
        number: {flag: getattr(token, flag) for flag in flags}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    update_json(files, TOKENIZER_CONFIG, {"added_tokens_decoder": {str(number): tokens[number] for number in tokens}})
    if "tokenizer.json" in files:
        listed = {token["id"]: token for token in json.loads(files["tokenizer.json"]).get("added_tokens", [])}
        listed = {number: {"id": number} | token for number, token in tokens.items()} | listed
        update_json(files, "tokenizer.json", {"added_tokens": [listed[number] for number in sorted(listed)]})
    if "added_tokens.json" in files:
        update_json(files, "added_tokens.json", {token["content"]: number for number, token in tokens.items()})


def _replace_template(files: dict[str, bytes], tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the tokenizer's chat template as a file of its own, and in the tokenizer's config if that held one."""
    for name in [name for name in files if _matches(name, TEMPLATE_PATTERNS)]:
        del files[name]
    with tempfile.TemporaryDirectory(prefix="megalign-") as scratch:
        tokenizer.save_chat_templates(scratch, {}, None, save_jinja_files=True)
        files |= {path.relative_to(scratch).as_posix(): path.read_bytes() for path in Path(scratch).rglob("*.jinja")}
    if "chat_template" in json.loads(files.get(TOKENIZER_CONFIG, b"{}")):
        template = tokenizer.chat_template
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        update_json(files, TOKENIZER_CONFIG, {"chat_template": template})
