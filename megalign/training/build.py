"""Build a rank's parts from a job: its engines, its sampler and its recipe."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megalign.bridge.model_spec import ModelSpec
from megalign.config.run import RunConfig
from megalign.data.sample import Sample
from megalign.data.traces import TraceEncoder
from megalign.engine.settings import Moe, Optim
from megalign.generation.builtin.hf import HfGenerator
from megalign.generation.generator import Completion
from megalign.generation.remote import RemoteGenerator
from megalign.generation.settings import Sampling
from megalign.hf.checkpoint import HfCheckpoint
from megalign.platform import ranks
from megalign.recipes.logprob_store import LogprobStore
from megalign.recipes.recipe import Recipe, Resources
from megalign.recipes.requirements import POLICY
from megalign.rewards.scoring import Rewards
from megalign.rollout.async_sampler import AsyncSampler
from megalign.rollout.episodes.conversation import ChatModel
from megalign.rollout.episodes.runner import EpisodeRunner
from megalign.rollout.prompt_order import PromptOrder
from megalign.rollout.sampler import Sampler
from megalign.run_context import RunContext
from megalign.tools.settings import TraceGenerationSettings
from megalign.tools.toolbox import Toolbox
from megalign.tools.tracer import TraceFunction, Tracer, trace_stops
from megalign.training.data import call_context, chat_encoder
from megalign.training.job import Job

if TYPE_CHECKING:
    from megalign.engine.engine import Engine

type Weights = Callable[[], Iterable[tuple[str, Tensor]]]
"""A function that streams a model's tensors under their Hugging Face names."""


def build_engine(
    run: RunConfig,
    spec: ModelSpec,
    optim: Optim,
    reference: HfCheckpoint | None = None,
    moe: Moe | None = None,
    offload_when_idle: bool = False,
) -> "Engine":
    # Megatron's import is slow, so only the ranks wait for it, and only once every check has passed.
    from megalign.engine.engine import Engine

    packing = run.train.model_dump(include={"microbatch_tokens", "max_microbatch_tokens", "share_prefixes"})
    reference, moe = reference or spec.checkpoint, moe or Moe()
    return Engine(spec, reference, optim=optim, moe=moe, offload_when_idle=offload_when_idle, **packing)


def build_engines(job: Job) -> dict[str, "Engine"]:
    """Return an engine for the policy, and one for each of the recipe's other local models, by role."""
    run = job.run
    engines = {POLICY: build_engine(run, job.spec, run.optim, job.reference, run.moe)}
    for role, model in run.requirements.local_models.items():
        engines[role] = build_engine(run, job.specs[role], model.optim or run.optim, offload_when_idle=True)
    return engines


def build_generator(job: Job, stops: list[list[int]] | None = None, engine: "Engine | None" = None) -> HfGenerator:
    """Return the built-in generator. It shares the vision tower of `engine`, whose weights it is to get."""
    run, tower = job.run, (lambda: engine.vision_tower) if engine else None
    return HfGenerator(
        job.checkpoint, run.precision, run.rollout.batch_size, stops, run.kernels.onednn, run.rollout, tower
    )


def build_tracer(job: Job, engine: "Engine", toolbox: Toolbox, context: RunContext) -> TraceFunction | None:
    """Return a function that generates tool traces with the engine's current weights, if the recipe needs one.

    The ranks share the work, and each one gets all the traces.
    """
    if not (trace := job.run.requirements.trace):
        return None
    assert isinstance(job.run.recipe, TraceGenerationSettings)
    encoder = TraceEncoder(trace, chat_encoder(job.run, job.checkpoint))
    generator = build_generator(job, trace_stops(encoder), engine)

    def generate(texts: list[list[int]], sampling: Sampling) -> list[Completion]:
        return [completion for (completion,) in generator.generate(texts, sampling, pause=context.check_stop)]

    tracer = Tracer(job.run.recipe, encoder, generate, partial(toolbox.run_across_ranks, context))

    def traces(samples: Sequence[Sample]) -> list[list[int]]:
        try:
            if encoder.settings.use_tools:
                generator.refit(engine.hf_weights(quantized=True))
            return tracer.traces(samples)
        finally:
            generator.release()

    return traces


def build_sampler(
    job: Job,
    weights: Weights,
    rewards: Rewards,
    toolbox: Toolbox,
    context: RunContext,
    remote: RemoteGenerator | None,
    order: PromptOrder | None = None,
    engine: "Engine | None" = None,
) -> Sampler | None:
    """Return the sampler of an online method. Only a training run has an `order`, and may be asynchronous."""
    if not (run := job.run).online:
        return None
    episodes = None
    if run.rollout.multi_turn and ranks.rank() == 0:
        # The episodes run on a thread of their own, so they need a tokenizer of their own.
        model = ChatModel(chat_encoder(run, job.checkpoint), call_context(run, job.checkpoint))
        episodes = EpisodeRunner(run.rollout, model, toolbox, context)
    common = weights, chat_encoder(run, job.checkpoint), rewards, run.seed, context, episodes
    if remote and order and run.rollout.max_staleness:
        return AsyncSampler(run.rollout, remote, *common, order=order)
    return Sampler(run.rollout, remote or build_generator(job, engine=engine), *common)


def build_recipe(
    job: Job,
    models: Mapping[str, Any],
    sampler: Sampler | None = None,
    generate_traces: TraceFunction | None = None,
    reference_cache: LogprobStore | None = None,
) -> Recipe:
    run = job.run
    has_dropout = run.lora.dropout > 0
    resources = Resources(
        models, job.steps, run.rollout, job.max_logprob_gap, has_dropout, sampler, generate_traces, reference_cache
    )
    return run.recipe_class.create(run.recipe, resources)
