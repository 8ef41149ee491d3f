"""Start a run: make every check that needs no ranks, lock the run folder, and launch the loop on the ranks."""

import time
from contextlib import ExitStack
from typing import Any

from megalign.config.run import RunConfig
from megalign.engine.sizing import MicrobatchSize
from megalign.errors import OutOfMemoryError
from megalign.hf.heads import classifier_class
from megalign.monitoring.trackers import check_trackers
from megalign.platform import ranks, signals
from megalign.platform.launch import run_on_ranks
from megalign.training import memory
from megalign.training.checkpointing import resume
from megalign.training.checkpointing.legacy import with_values
from megalign.training.job import Job
from megalign.training.rank import train_rank
from megalign.training.run_folder import RunFolder


def train(run: RunConfig, started: float | None = None) -> None:
    """Train a run to its end or its next stop. `train.time_limit` counts from `started`, which by default is now."""
    deadline = run.train.time_limit and (started or time.time()) + run.train.time_limit
    folder, is_rank_0 = RunFolder(run), ranks.rank() == 0
    check_trackers(run.log)
    with ExitStack() as stack:
        # A folder that no run has used is left as it is until all the checks have passed.
        locked = is_rank_0 and folder.lock.exists()
        if locked:
            stack.enter_context(folder.locked())
        run = with_values(run, ranks.from_rank_0(_check_folder(run, folder) if is_rank_0 else {}))
        job = Job.prepare(run)
        if is_rank_0 and not locked:
            stack.enter_context(folder.locked())
        # Rank 0 alone reads the run folder, and every rank must pack alike even if their devices differ.
        if not (size := ranks.from_rank_0(_begin(job, folder) if is_rank_0 else None)):
            return
        job = memory.with_microbatch_size(job, MicrobatchSize(*size))
        stack.enter_context(signals.listening())
        try:
            run_on_ranks(job.ranks, train_rank, job, folder, deadline)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}\n{memory.advice(job)}") from None


def _check_folder(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """Check the settings against those of the stored run, and return the keys that are taken over from it."""
    resume.check_before_loading(run, folder)
    return resume.inherited_settings(run, folder)


def _begin(job: Job, folder: RunFolder) -> MicrobatchSize | None:
    """Print what will run, and return its microbatch size, or None if the run has finished already."""
    size = memory.microbatch_size(job, resume.stored_settings(job.run, folder))
    job = memory.with_microbatch_size(job, size)
    sets = "".join(f"\n{name}: {data.summary()}" for name, data in job.data.named().items())
    kernels = f"{job.spec.attention.describe()}; {job.spec.kernel_choice.describe()}"
    growth = f", or up to {size.limit:,} to share a long prefix" if size.limit > size.tokens else ""
    print(f"{job.describe()}\nkernels: {kernels}\nmicrobatches: {size.tokens:,} tokens{growth}{sets}", flush=True)
    for data in job.data.named().values():
        for line in data.warnings():
            print(line, flush=True)
    if not resume.check_start(job, folder):
        return None
    if warning := memory.warning(job):
        print(warning, flush=True)
    model = job.checkpoint
    family = model.stored_config["model_type"] if model.keeps_vision else model.config.model_type
    if model.reward_head and not classifier_class(family):
        reader = "megalign" if model.keeps_vision else "`megalign score`"
        print(f"warning: transformers has no classifier of the type {family}: only {reader} will read this one")
    folder.write_config(job.run)
    return size
