"""Time an update on 8 answers to one long prompt, with and without prefix sharing, on hybrid models."""

import tempfile
from pathlib import Path

import numpy as np
from transformers.utils import logging

from benchmarks.sharing import time_updates
from megalign import Sample
from megalign.platform.launch import start_ranks
from tests.models import VOCABULARY, save_tiny

PROMPT_TOKENS, ANSWER_TOKENS, ANSWERS = 1024, 64, 8
COMMON = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "max_position_embeddings": 2048}
MODELS = {
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 64, "chunk_size": 64}
    | {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256},
}


def updates(folder):
    """Return the seconds of the updates with sharing, and of those without it."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(2, VOCABULARY, PROMPT_TOKENS)
    mask = np.arange(PROMPT_TOKENS + ANSWER_TOKENS) >= PROMPT_TOKENS
    groups = [[Sample([*prompt, *rng.integers(2, VOCABULARY, ANSWER_TOKENS)], mask)] for _ in range(ANSWERS)]
    return time_updates(folder, groups, groups)


if __name__ == "__main__":
    logging.disable_progress_bar()
    for family, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            (seconds,) = start_ranks(1, updates, save_tiny(Path(scratch), family, **COMMON, **sizes))
        shared, unshared = np.median(seconds, axis=1)
        print(f"{family}: {shared:.2f} s an update, against {unshared:.2f} s without sharing: {unshared / shared:.1f}x")
