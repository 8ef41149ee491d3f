"""Decide whether a command may resume a stored run, and from which checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from megalign.config.loading import parse_stored
from megalign.config.run import RunConfig
from megalign.data.dataset import Dataset
from megalign.data.template import reads_the_clock
from megalign.errors import UserError, closest_match
from megalign.platform import ranks
from megalign.platform.disk import unused_path
from megalign.run_context import RunContext
from megalign.training.checkpointing.changes import changes
from megalign.training.checkpointing.index import (
    Checkpoint,
    DamagedCheckpointError,
    checkpoints_by_step,
    find_checkpoint,
)
from megalign.training.checkpointing.legacy import DATE_KEY, inherited_values
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder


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
    newest_first = map(_open_if_readable, checkpoints_by_step(folder.checkpoints).values())
    return next(filter(None, newest_first), None), False


def stored_settings(run: RunConfig, folder: RunFolder) -> RunConfig | None:
    """Return the settings of the run that this one resumes or forks."""
    earlier, (saved, _) = folder.earlier_run(), _starting_point(run, folder)
    # The checkpoint's settings come first, because the user may have edited config.yaml and given it to this command.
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
