"""What one rank does in a training run: build the models, restore a checkpoint, and run the loop."""

from contextlib import ExitStack, closing
from functools import partial

from megalign.errors import OutOfMemoryError, UserError, first_line
from megalign.monitoring.console import ProgressDisplay
from megalign.monitoring.meter import StepMeter
from megalign.monitoring.report import write_report
from megalign.platform import ranks, stall
from megalign.platform.device import is_out_of_memory
from megalign.platform.memory import gc_ignoring_existing_objects
from megalign.recipes.requirements import POLICY
from megalign.rewards.scoring import Rewards
from megalign.rollout.prompt_order import PromptOrder
from megalign.tools.toolbox import Toolbox
from megalign.training.batches import BatchLoader
from megalign.training.build import build_engines, build_recipe, build_sampler, build_tracer
from megalign.training.checkpointing.index import DESCRIPTION, Checkpoint, Progress
from megalign.training.checkpointing.reference_cache import ReferenceCache
from megalign.training.checkpointing.resume import choose_checkpoint
from megalign.training.checkpointing.saver import CheckpointSaver, RunState
from megalign.training.context import TrainingContext
from megalign.training.evaluation.evaluator import Evaluator
from megalign.training.job import Job
from megalign.training.loop import Loop
from megalign.training.metric_log import MetricLog
from megalign.training.run_folder import RunFolder
from megalign.training.servers import connect_servers


def train_rank(job: Job, folder: RunFolder, deadline: float | None) -> None:
    try:
        with ExitStack() as stack:
            display = stack.enter_context(ProgressDisplay(job.steps, quiet=ranks.rank() > 0))
            loop = _build_loop(TrainingContext(job, folder, display, deadline), stack)
            with stall.watchdog(job.run.watch.stall, lambda: f"after step {loop.progress.step}"):
                loop.run()
        if ranks.rank() == 0:
            _write_report(folder)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(f"rank {ranks.rank()} ran out of memory: {first_line(error)}") from None
        raise


def _build_loop(context: TrainingContext, stack: ExitStack) -> Loop:
    """Build the loop's parts. Whatever has to be closed afterwards is entered into `stack`."""
    job, run, folder = context.job, context.job.run, context.folder
    # Servers and rewards come first, so that a fault in one shows before the weights load.
    rewards = stack.enter_context(closing(Rewards(run.rewards, run.precision, context)))
    toolbox = stack.enter_context(closing(Toolbox(job.tools)))
    servers = stack.enter_context(connect_servers(job, folder.path, context))
    rewards.start()

    engines = build_engines(job)
    policy = engines[POLICY]
    weights, order = partial(policy.hf_weights, quantized=True), PromptOrder(job.batch)
    sampler = build_sampler(job, weights, rewards, toolbox, context, servers.generator, order, policy)
    if sampler:
        stack.callback(sampler.close)
    checkpoint = choose_checkpoint(run, folder, context)
    cache = stack.enter_context(closing(ReferenceCache(job, folder, checkpoint, context)))
    recipe = build_recipe(job, engines | servers.models, sampler, build_tracer(job, policy, toolbox, context), cache)
    state = RunState({role: engines[role] for role in job.trained_specs}, servers.models, recipe, order)

    state.restore(checkpoint)
    if checkpoint:
        context.print(f"resuming from {checkpoint.path}")
    if run.quantize.format:
        stored_ranges = checkpoint.path / DESCRIPTION if checkpoint else None
        policy.quantize(run.quantize.format, job.data.train.evenly_spaced(run.quantize.rows), ranges_from=stored_ranges)

    saver, progress = CheckpointSaver(job, folder, state, checkpoint), _rewind(job, folder, checkpoint)
    context.begin(progress, saver)
    stack.enter_context(gc_ignoring_existing_objects())
    return Loop(
        job,
        folder,
        state,
        progress,
        context,
        saver,
        batches=stack.enter_context(closing(BatchLoader(job, policy, recipe, sampler))),
        evaluator=Evaluator(job, recipe, progress, context),
        meter=StepMeter(run, folder.path, [engine.take_usage for engine in engines.values()]),
        log=stack.enter_context(closing(MetricLog(context))),
    )


def _rewind(job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> Progress:
    """Return the progress to start from, and set aside whatever the run folder has from after that point."""
    progress = checkpoint.index.progress.model_copy(deep=True) if checkpoint else Progress()
    if checkpoint and not folder.owns(checkpoint):
        # A fork takes its source's weights and step, but none of its metrics or evaluations.
        progress = Progress(step=progress.step, skipped=progress.skipped, updates=progress.updates)
    if ranks.rank() == 0:
        phase_ends = {phase.definition.folder: phase.last_step for phase in job.phases if phase.definition}
        folder.rewind(progress, job.run.precision, phase_ends)
    progress.lines = ranks.broadcast(progress.lines)
    return progress


def _write_report(folder: RunFolder) -> None:
    """The run's results are safe by now, so a report that cannot be written is only a warning."""
    try:
        if folder.metrics.exists():
            write_report([folder.path], folder.path / "report.html")
    except UserError as error:
        print(f"warning: no report was written: {error}", flush=True)
