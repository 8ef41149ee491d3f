"""Compare a run's settings with the stored ones, and refuse a change that a resume or a fork does not allow."""

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from megalign.config.loading import dump_run
from megalign.config.run import RunConfig
from megalign.errors import UserError
from megalign.recipes import section_name
from megalign.rpc.settings import is_url
from megalign.training.checkpointing.legacy import DATE_KEY, LEGACY_VALUES, with_legacy_values

MAY_CHANGE = [
    "output",
    "precision",
    "trust_remote_code",
    "data.cache",
    "data.max_image_pixels",
    "data.image_urls",
    "train.steps",
    "train.epochs",
    "train.microbatch_tokens",
    "train.max_microbatch_tokens",
    "train.share_prefixes",
    "train.recompute",
    "train.eval_every",
    "train.skip_non_finite",
    "train.time_limit",
    "optim.*",
    "parallel.*",
    "checkpoint.every",
    "checkpoint.keep",
    "checkpoint.best",
    "kernels.*",
    "log.*",
    "watch.*",
    "slurm.*",
    "workers.*",
    "rollout.engine",
    "rollout.urls",
    "rollout.timeout",
    "rollout.retries",
    "rollout.folder",
    "rollout.transfer",
    "rollout.server.*",
    "rollout.prefix_cache_gib",
    "rollout.cuda_graphs",
    "rollout.max_staleness",
    "rollout.in_order",
    "rollout.step_timeout",
    "rollout.episode_timeout",
    "rollout.max_concurrent_episodes",
    "rollout.episode_workers",
    "rollout.on_error",
    "rollout.batch_size",
    "rollout.max_gap",
    "rollout.save_every",
    "rollout.tool_timeout",
    "rollout.tool_workers",
    "rewards.*.timeout",
    "rewards.*.retries",
    "rewards.*.workers",
    "rewards.*.concurrency",
    "rewards.*.api_key_env",
    "rewards.*.on_error",
    "rewards.*.tool_timeout",
    "rewards.*.tool_workers",
]
"""Patterns of the keys that any resumed run may change."""
PATH_KEYS = (
    "method",
    "model",
    "reference",
    "output",
    "data.train",
    "data.eval",
    "data.chat_template",
    "checkpoint.start_from",
)
"""The keys whose values may be paths. They are compared by the file that they resolve to."""
FINGERPRINTED_KEYS = ("model", "reference", "data.train", "data.eval", "data.chat_template")
"""The keys whose files may move, because a checkpoint's fingerprints show whether their contents have changed."""


def _flatten(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys. Each reward gets its index, and a key of `data` keeps its whole value."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key == "rewards":
            value = dict(enumerate(value))
        flat |= _flatten(value, f"{key}.") if isinstance(value, dict) and prefix != "data." else {key: value}
    return flat


def _is_same_value(key: str, first: Any, second: Any, path_keys: Collection[str]) -> bool:
    if is_url(first) and is_url(second) and (fnmatchcase(key, "*.url") or fnmatchcase(key, "rewards.*.source")):
        # A worker may come back at another address.
        return True
    if key in path_keys and isinstance(first, str) and isinstance(second, str):
        return os.path.realpath(first) == os.path.realpath(second)
    return bool(first == second)


def _without_paths(value: Any) -> Any:
    """Return what a setting says besides its paths: the weights of a mix, the names of sets, or a fraction."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return "" if isinstance(value, str) else value


def changes(before: RunConfig, run: RunConfig, fork: bool = False, may_move: bool = False) -> list[str]:
    """Describe each setting that differs from `before`. Raise if a resume, or a fork, may not change one of them.

    With `may_move`, the data and the models may have new paths. The caller must then compare their fingerprints.
    """
    before = with_legacy_values(before)
    allowed = [*MAY_CHANGE, *run.recipe_class.may_change]
    if before.data.legacy:
        # The run takes these keys over once it has passed the first checks. The fingerprints check the date.
        allowed += [*LEGACY_VALUES, DATE_KEY]
    if fork:
        allowed += ["moe.*", "quantize.*", "lora.dropout", "rollout.*", "rewards.*", f"{section_name(run.method)}.*"]
    if run.requirements.phases:
        # These keys decide where each phase ends.
        allowed = [key for key in allowed if key not in ("train.steps", "train.epochs")]
    # The seed picks the rows that a fraction holds out.
    if fork and not isinstance(run.data.eval, float):
        allowed.append("seed")
    # A run may forget where it was forked from, but cannot take another origin.
    if fork or run.checkpoint.start_from is None:
        allowed.append("checkpoint.start_from")
    old, new = _flatten(dump_run(before)), _flatten(dump_run(run))
    for key in ("train.microbatch_tokens", "train.max_microbatch_tokens"):
        # `auto` keeps the stored size.
        if "auto" in (old[key], new[key]):
            new[key] = old[key]
    if may_move:
        movable = [*FINGERPRINTED_KEYS, *(model.key for model in run.requirements.local_models.values())]
        allowed += [key for key in movable if _without_paths(old.get(key)) == _without_paths(new.get(key))]
    paths = [*PATH_KEYS, *(model.key for model in run.requirements.models.values())]
    keys = new | old if _is_same_value("method", before.method, run.method, paths) else ["method"]
    changed = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in keys
        if not _is_same_value(key, old.get(key), new.get(key), paths)
    }
    if refused := [text for key, text in changed.items() if not any(fnmatchcase(key, each) for each in allowed)]:
        start = f"cannot fork {run.checkpoint.start_from}" if fork else f"cannot resume the run in {run.output}"
        advice = "export it, and give that as model" if fork else "choose another output"
        raise UserError(f"{start} with {'; '.join(refused)}. Set it back, or {advice}")
    return list(changed.values())
