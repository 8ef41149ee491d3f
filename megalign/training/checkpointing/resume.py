"""Decide whether a command may resume a stored run, and from which checkpoint."""

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megalign.config.loading import dump_run, parse_stored
from megalign.config.run import RunConfig
from megalign.data.dataset import Dataset
from megalign.data.template import reads_the_clock
from megalign.errors import UserError, closest_match
from megalign.platform import ranks
from megalign.platform.disk import unused_path
from megalign.recipes import section_name
from megalign.rpc.settings import is_url
from megalign.run_context import RunContext
from megalign.training.checkpointing.index import (
    Checkpoint,
    DamagedCheckpointError,
    checkpoints_by_step,
    find_checkpoint,
)
from megalign.training.checkpointing.legacy import DATE_KEY, LEGACY_VALUES, inherited_values, with_legacy_values
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder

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
"""The keys whose files may move, because a checkpoint's fingerprints show whether they still hold the same."""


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


def check_best(run: RunConfig, metrics: Collection[str]) -> None:
    if metrics and (name := run.checkpoint.best) and name not in metrics:
        raise UserError(
            f"checkpoint.best={name} is not a metric of this run; the nearest is {closest_match(name, metrics)}"
        )


def check_before_loading(run: RunConfig, folder: RunFolder) -> None:
    """Raise for every problem that shows in the settings alone, before any model or data is loaded."""
    start_from = run.checkpoint.start_from
    if start_from and Path(start_from).expanduser().resolve().is_relative_to(folder.path.resolve()):
        raise UserError(f"checkpoint.start_from={start_from} lies in output, and a fork needs a new folder")
    if before := folder.earlier_run():
        changes(before, run, may_move=bool(checkpoints_by_step(folder.checkpoints)))
        check_best(run, folder.evaluation_metrics())
    if start_from and not checkpoints_by_step(folder.checkpoints) and not folder.model.exists():
        changes(parse_stored(find_checkpoint(start_from).index.settings), run, fork=True, may_move=True)


def _starting_point(run: RunConfig, folder: RunFolder) -> tuple[Checkpoint | None, bool]:
    """Return the checkpoint that the run would start from, and whether it is another run's."""
    if run.checkpoint.start_from and not checkpoints_by_step(folder.checkpoints) and folder.finished_step() is None:
        return find_checkpoint(run.checkpoint.start_from), True
    return next(
        (saved for saved in map(_open_if_readable, checkpoints_by_step(folder.checkpoints).values()) if saved), None
    ), False


def stored_settings(run: RunConfig, folder: RunFolder) -> RunConfig | None:
    """Return the settings of the run that this one resumes or forks."""
    earlier, (saved, _) = folder.earlier_run(), _starting_point(run, folder)
    # Not config.yaml, which may be the very file that the user has edited and given to this command.
    return parse_stored(saved.index.settings) if saved else earlier


def inherited_settings(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """Return the keys that a run takes over from the stored one without being told to, as JSON values."""
    before = stored_settings(run, folder)
    return inherited_values(run, before, _starting_point(run, folder)[0]) if before else {}


def check_start(job: Job, folder: RunFolder) -> bool:
    """Refuse a job that cannot resume from what is stored, and print what has changed.

    Return False if the run has finished already.
    """
    run, before, finished = job.run, stored_settings(job.run, folder), folder.finished_step()
    saved, fork = _starting_point(run, folder)
    changed = changes(before, run, fork, may_move=bool(saved)) if before else []
    if saved and before:
        try:
            _check_contents(job, saved, fork)
        except UserError:
            # If another path was given, the message should name that as the cause.
            changes(before, run, fork)
            raise
    if fork and saved and (step := saved.index.progress.step):
        for phase in job.phases:
            if phase.definition and phase.steps_before < step < phase.last_step:
                name = phase.definition.name
                raise UserError(f"cannot fork at step {step}, inside {name}: fork the checkpoint of its last step")
    for change in changed:
        print(f"changed {change}", flush=True)
    reached = finished or (saved.index.progress.step if saved else 0)
    if job.steps < reached or (fork and job.steps == reached):
        raise UserError(f"these settings make {job.steps} steps, but the run has taken {reached} already")
    if finished == job.steps:
        print(f"this run finished at step {finished}, so nothing was trained; its model is {folder.model}", flush=True)
    elif finished is not None and finished not in checkpoints_by_step(folder.checkpoints):
        raise UserError(f"the run in {folder.path} kept no checkpoint of its last step; start a new one from its model")
    return finished != job.steps


def _open_if_readable(path: Path) -> Checkpoint | None:
    try:
        return Checkpoint.open(path)
    except DamagedCheckpointError:
        return None


def _check_contents(job: Job, saved: Checkpoint, fork: bool) -> None:
    """Refuse a job whose data or models differ from those that the checkpoint was trained with."""
    models, step = job.run.requirements.models, saved.index.progress.step
    for role, model in models.items():
        if (was_remote := bool(saved.index.remote_save(role))) != bool(model.connect):
            where = "on a worker: set" if was_remote else "in the run itself: leave out"
            raise UserError(f"the {role} of {saved.path} was {where} {model.section}.url")
    # A phase that has not begun may be new, or have other data. A fork may replace a frozen model.
    may_differ = [phase.data_key for phase in job.phases if phase.definition and phase.steps_before >= step]
    may_differ += [role for role, model in models.items() if fork and not model.optim]
    for key, source in job.inputs.items():
        if key not in may_differ and saved.index.fingerprints.get(key) != job.fingerprints[key]:
            name, cause = (
                (source.path, "its rows, or the tokens that the model makes of them,")
                if isinstance(source, Dataset)
                else (source.name, "its weights")
            )
            message = f"{key}: {name} has changed since {saved.path} was saved: {cause} differ"
            if isinstance(source, Dataset) and job.run.data.legacy and reads_the_clock(job.checkpoint.tokenizer()):
                message += f". The chat template writes the date: set {DATE_KEY} to the day of the run's first start"
            raise UserError(message)


def choose_checkpoint(run: RunConfig, folder: RunFolder, context: RunContext) -> Checkpoint | None:
    """Return the newest intact checkpoint, or else the one to fork. Newer, damaged ones are renamed.

    All the ranks must call this, and each checks some of the files.
    """
    in_folder = ranks.on_rank_0(lambda: list(checkpoints_by_step(folder.checkpoints).values()))
    candidates = in_folder or ([find_checkpoint(run.checkpoint.start_from).path] if run.checkpoint.start_from else [])
    damaged: list[str] = []
    for path in candidates:
        try:
            saved = Checkpoint.open(path)
            damage = saved.damage(ranks.rank(), ranks.world_size())
        except DamagedCheckpointError as error:
            damage = str(error)
        if damage := next(filter(None, ranks.gather(damage)), None):
            damaged.append(damage)
            continue
        if ranks.rank() == 0:
            for bad, reason in zip(candidates, damaged, strict=False):
                with folder.writing():
                    renamed = bad.rename(unused_path(bad.with_suffix(".damaged")))
                    context.print(f"warning: {reason}; it is now {renamed.name}")
        return saved
    if damaged:
        raise UserError(f"{'; '.join(damaged)}. There is no earlier checkpoint to resume from")
    return None
