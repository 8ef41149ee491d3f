"""`megalign eval`: score a model on a method's held-out sets, without training data or an optimizer."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from megalign.bridge.settings import Parallel
from megalign.bridge.stream import PipelinePlace, Selection, WeightStream
from megalign.config.loading import load_stored, parse_stored
from megalign.config.run import RunConfig
from megalign.errors import OutOfMemoryError, UserError, first_line
from megalign.generation.generator import FixedWeightsGenerator
from megalign.hf.architecture import SCORE_HEAD
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.families import is_vision
from megalign.hf.run_checkpoints import description_folder
from megalign.monitoring.console import evaluation_table
from megalign.platform import ranks
from megalign.platform.device import is_out_of_memory
from megalign.platform.launch import run_on_ranks
from megalign.platform.user_code.user_file import is_file_spec
from megalign.recipes.recipe import Recipe
from megalign.recipes.requirements import POLICY
from megalign.rewards.scoring import Rewards
from megalign.run_context import RunContext
from megalign.tools.toolbox import Toolbox
from megalign.training.build import build_engines, build_recipe, build_sampler, build_tracer
from megalign.training.checkpointing.index import Checkpoint
from megalign.training.evaluation.folder import EvalFolder
from megalign.training.evaluation.held_out import score_part
from megalign.training.evaluation.statistics import Statistics
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder, is_run_config
from megalign.training.servers import connect_servers, may_send_images

PROGRESS_SECONDS = 30


def evaluate(run: RunConfig, refit: bool = False) -> dict[str, float]:
    """Evaluate with settings from `load_eval_run`, write the results to `output`, and return the metrics.

    Generation servers are sent the model's weights only with `refit`.
    """
    assert run.output
    if refit and not run.rollout.urls:
        raise UserError("--refit sends the model's weights to servers: set rollout.engine and rollout.urls")
    folder, say = EvalFolder(ranks.from_rank_0(run.output)), RunContext().print
    folder.check()
    trained_by, step = _run_and_step_of(run.model)
    keep_weights = bool(run.rollout.urls) and not refit
    job = _prepare(_with_reference(run, trained_by), keep_weights)
    if keep_weights:
        say(
            f"evaluating the weights that the server already has; {run.model} gives only the tokenizer and the chat "
            "template. --refit would send its weights"
        )
    else:
        say(f"evaluating {job.describe()}")
    for name, data in job.data.evals.items():
        say("\n".join([f"{name}: {data.summary()}", *data.warnings()]))
    try:
        metrics = run_on_ranks(job.ranks, _evaluate_rank, job, folder, keep_weights)
        if ranks.rank() == 0:
            folder.finish(job.run, {"step": 0 if keep_weights else step, **metrics})
    finally:
        folder.discard_partial_answers()
    say(f"{evaluation_table(metrics)}\nwrote {folder.metrics} and {folder.answers}")
    return metrics


def _run_and_step_of(model: str) -> tuple[RunConfig | None, int]:
    """If the model is a run's checkpoint or export, return that run's settings and the model's step."""
    path = Path(model).expanduser().resolve()
    if description_folder(path):
        index = Checkpoint.open(path).index
        return parse_stored(index.settings), index.progress.step
    # An export is a model in its own right, whatever has become of the run's other files.
    with suppress(UserError):
        if path.name == "model" and is_run_config(config := path.parent / "config.yaml"):
            stored = load_stored(config).model_copy(update={"output": str(path.parent)})
            return stored, RunFolder(stored).finished_step() or 0
    return None, 0


def _with_reference(run: RunConfig, trained_by: RunConfig | None) -> RunConfig:
    """Unless a reference model is given, take the one with which this method has trained the model."""
    if run.reference or not run.requirements.reference:
        return run
    if trained_by and trained_by.method == run.method:
        reference = trained_by.reference or trained_by.model
        RunContext().print(f"the reference is {reference}, as in the model's training; reference=NAME gives another")
        return run.model_copy(update={"reference": reference})
    RunContext().print(
        "warning: the model is its own reference, so every log-ratio is 0. Add reference=NAME, usually the model "
        "that training started from"
    )
    return run


def _needs_engine(run: RunConfig) -> bool:
    """Return whether Megatron's model is needed. Merely sampling and scoring answers needs only a generator."""
    return bool(not run.online or run.requirements.models or run.quantize.format or is_file_spec(run.method))


def _prepare(run: RunConfig, keep_weights: bool) -> Job:
    if _needs_engine(run):
        job = Job.prepare(run)
    else:
        # Each rank generates with a whole model, so of the layout only the number of replicas matters.
        replicas = None if ranks.launched() else 1 if run.rollout.urls else run.parallel.dp
        job = Job.prepare(run.model_copy(update={"parallel": Parallel(dp=replicas)}), weights=not keep_weights)
    if run.requirements.reward_head and SCORE_HEAD not in job.checkpoint.files:
        raise UserError(f"model {run.model} is not a reward model: it has no {SCORE_HEAD}")
    return job


def _evaluate_rank(job: Job, folder: EvalFolder, keep_weights: bool) -> dict[str, float]:
    context, statistics, last_report = RunContext(), Statistics(), time.monotonic()
    ranks.connect()
    ranks.on_rank_0(partial(folder.add_answers, []))
    try:
        with ExitStack() as stack:
            recipe = _build_recipe(job, folder, keep_weights, context, stack)
            for prefix, dataset in job.data.evals.items():
                start, name = 0, prefix.partition("/")[2]
                while start < len(dataset):
                    part = score_part(recipe, prefix, dataset, start, job.run.train.batch_size)
                    for row in part.rows:
                        statistics.add(prefix, row)
                    records = [({"set": name} if name else {}) | record for record in part.records]
                    ranks.on_rank_0(partial(folder.add_answers, records, part.images))
                    start = part.stop
                    if time.monotonic() - last_report > PROGRESS_SECONDS:
                        last_report = time.monotonic()
                        context.print(f"{prefix}: {start:,} of {len(dataset):,} rows")
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = "Lower rollout.batch_size" if job.run.online else "Lower train.microbatch_tokens"
            raise OutOfMemoryError(f"rank {ranks.rank()} ran out of memory: {first_line(error)}. {advice}") from None
        raise
    return statistics.metrics()


def _build_recipe(job: Job, folder: EvalFolder, keep_weights: bool, context: RunContext, stack: ExitStack) -> Recipe:
    """Build the recipe with its models. Whatever has to be closed afterwards is entered into `stack`."""
    run, model = job.run, job.checkpoint
    rewards = stack.enter_context(closing(Rewards(run.rewards, run.precision, context)))
    toolbox = stack.enter_context(closing(Toolbox(job.tools)))
    servers = stack.enter_context(connect_servers(job, folder.path, context, keep_weights))
    rewards.start()

    engines = build_engines(job) if _needs_engine(run) else {}
    policy = engines.get(POLICY)
    if policy and run.quantize.format:
        rows = next(iter(job.data.evals.values())).evenly_spaced(run.quantize.rows)
        policy.quantize(run.quantize.format, rows, ranges_from=model.folder)
    # A server that has restarted needs the weights again, so they are a stream that can be read more than once.
    stored = WeightStream(
        lambda _: ((name, model.tensor(name)) for name in model.architecture.shapes),
        PipelinePlace(stage=0, stages=1, is_first=ranks.rank() == 0),
    )
    sampler = build_sampler(job, tuple, rewards, toolbox, context, servers.generator, engine=policy)
    if sampler:
        stack.callback(sampler.close)
        weights: Iterable[tuple[str, Tensor]] = ()
        if not keep_weights:
            weights = policy.hf_weights(quantized=True) if policy else stored
            if run.rollout.urls and may_send_images(job):
                weights = _with_stored_tower(WeightStream.of(weights), model)
        sampler.generator = FixedWeightsGenerator(sampler.generator, weights)
    tracer = build_tracer(job, policy, toolbox, context) if policy else None
    return build_recipe(job, {POLICY: None} | engines, sampler, tracer)


def _with_stored_tower(weights: WeightStream, model: HfCheckpoint) -> WeightStream:
    """Add the whole vision tower to a refit, since a server may have started from a model with another one."""

    def read(selection: Selection) -> Iterator[tuple[str, Tensor]]:
        yield from (named for named in weights.read(selection) if not is_vision(named[0]))
        if not selection.own_stage or weights.place.stage == weights.place.stages - 1:
            yield from model.vision_tensors()

    return WeightStream(read, weights.place)
