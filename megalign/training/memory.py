"""Fit a job to this machine's memory: choose its microbatch size, and say what would help if it does not fit."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from megalign.bridge.adapters import Adapters
from megalign.config.run import RunConfig
from megalign.data.sample import flatten_groups
from megalign.engine.cost import CostEstimate
from megalign.engine.sizing import MicrobatchSize, choose_size
from megalign.engine.tree import computed_spans
from megalign.engine.workload import TowerWorkload, Workload
from megalign.hf.architecture import Architecture
from megalign.hf.checkpoint import HfCheckpoint
from megalign.platform import ranks
from megalign.platform.device import has_device_memory, memory_bytes
from megalign.platform.ranks import local_world_size
from megalign.recipes.requirements import POLICY
from megalign.training.job import Job, extra_lora

GIB = 2**30
SERVER_PROCESS_BYTES = 2 * GIB
"""An allowance for what a colocated server keeps even while it sleeps, such as its CUDA context and its graphs."""


def describe_workload(
    run: RunConfig,
    policy: Architecture,
    on_gpu: bool,
    rank_count: int,
    tokens: int,
    extras: Mapping[str, Architecture],
    memory: float,
) -> Workload:
    """Describe the models that a run holds, for a cost estimate.

    `tokens` is the length of one sample. An extra model that `extras` lacks is assumed to have the policy's layers.
    `memory` is the bytes of one rank's device.
    """
    element_bytes = 4 if run.precision == "fp32" else 2
    answers_per_rank = math.ceil(run.train.batch_size * run.rollout.samples / rank_count)
    answers = min(run.rollout.batch_size, answers_per_rank)
    # An answer's cache has keys and values for each token, and one state, in fp32, for each recurrent layer.
    kv_cache = (
        answers
        * tokens
        * sum(each.key_value_heads * (each.head_dim + each.value_head_dim) for each in policy.attentions)
    )
    if sizes := policy.recurrent:
        states = (
            answers * sum(layer.recurrent for layer in policy.layers) * sizes.heads * sizes.key_dim * sizes.value_dim
        )
        kv_cache += states * 4 // element_bytes
    weights = sum(map(math.prod, policy.shapes.values())) * element_bytes
    generates = (run.online and run.rollout.engine == "hf") or bool(run.requirements.trace)
    # The built-in generator's prefix cache keeps the answers that have left the batch, up to its limit.
    finished = (answers_per_rank / answers - 1) * kv_cache * element_bytes
    builtin_bytes = weights + kv_cache * element_bytes + min(finished, run.rollout.prefix_cache_bytes(memory))
    generator_bytes, server_bytes = builtin_bytes if generates else 0.0, 0.0
    if run.online and run.rollout.colocated and on_gpu:
        awake = run.rollout.server.memory * memory
        sleeps = run.rollout.server.sleeps(on_gpu)
        generator_bytes = max(generator_bytes, awake) if sleeps else generator_bytes
        server_bytes = SERVER_PROCESS_BYTES + (0 if sleeps else awake)
    elif run.online and run.rollout.colocated:
        # The ranks of a machine share one server, which never frees its memory.
        server_bytes = (SERVER_PROCESS_BYTES + weights) / local_world_size(rank_count) + kv_cache * element_bytes
    trained, frozen = list[Workload](), list[Workload]()
    for role, extra in run.requirements.local_models.items():
        model = extras.get(role) or (policy.with_scalar_head() if extra.value_head else policy)
        adapters = Adapters.of(extra_lora(extra, run.lora), model, run.seed)
        (trained if extra.optim else frozen).append(
            Workload(model, adapters, element_bytes, reference=False, on_gpu=on_gpu)
        )
    return Workload(
        policy,
        Adapters.of(run.lora, policy, run.seed),
        element_bytes,
        reference=run.recipe_class.runs_reference(run.recipe),
        on_gpu=on_gpu,
        generator_bytes=generator_bytes,
        server_bytes=server_bytes,
        other_trained=tuple(trained),
        teachers=tuple(frozen),
    )


def describe_tower(
    run: RunConfig, policy: HfCheckpoint, extras: Iterable[HfCheckpoint], largest_image: int, step_tokens: float
) -> TowerWorkload:
    """Describe the vision towers of a run with images. The last two arguments are those of `TowerWorkload`."""
    vision = policy.require_vision()
    # Models from one checkpoint share a frozen tower.
    frozen = {extra.name: extra.vision for extra in extras if extra.vision}
    if run.recipe_class.runs_reference(run.recipe):
        frozen[run.reference or run.model] = vision
    if run.vision.train == "none":
        frozen.pop(policy.name, None)
    return TowerWorkload(vision, run.vision.train, largest_image, step_tokens, tuple(frozen.values()))


def _tower_of(job: Job) -> TowerWorkload | None:
    """Describe the job's towers by its first batch and its largest row, or return None if it loads no tower."""
    if not job.data.has_images and job.run.vision.train == "none":
        return None
    batch, largest = (
        {span.image: span.stop - span.start for sample in flatten_groups(groups) for span in sample.images}
        for groups in (job.batch(1), [job.data.train.largest()])
    )
    extras = [spec.checkpoint for role, spec in job.specs.items() if role != POLICY]
    largest_image = max((batch | largest).values(), default=0)
    return describe_tower(job.run, job.checkpoint, extras, largest_image, sum(batch.values()))


def _largest_row_cost(job: Job) -> CostEstimate:
    """Estimate a step whose microbatches each hold the job's largest row."""
    run = job.run
    new_tokens = run.rollout.max_new_tokens if run.online else 0
    spans = computed_spans(job.data.train.largest(), run.train.share_prefixes)
    row = new_tokens + sum(stop - start for start, stop in spans)
    architectures = {role: spec.checkpoint.architecture for role, spec in job.specs.items()}
    on_gpu, memory = has_device_memory(), ranks.memory_per_rank(job.ranks)
    work = describe_workload(run, job.checkpoint.architecture, on_gpu, job.ranks, row, architectures, memory)
    # New tokens make LoRA train the embedding and the head too.
    work = replace(work, adapters=job.spec.adapters, tower=_tower_of(job))
    samples = run.rollout.samples if run.online else 1
    tokens = sum((len(sample.tokens) + new_tokens) * samples for group in job.batch(1) for sample in group)
    step_tokens = tokens / (run.parallel.dp or 1)
    return CostEstimate(
        work, run.parallel, row, recompute=run.train.recompute, offload=run.optim.offload, step_tokens=step_tokens
    )


def microbatch_size(job: Job, earlier: RunConfig | None = None) -> MicrobatchSize:
    """Resolve `auto` in the job's microbatch size. `earlier` has the settings of the run that it resumes."""
    cost, memory = _largest_row_cost(job), ranks.memory_per_rank(job.ranks)

    def resolve_size(run: RunConfig) -> MicrobatchSize:
        given = run.train.microbatch_tokens, run.train.max_microbatch_tokens
        return choose_size(*given, lambda tokens: replace(cost, tokens=tokens), memory)

    def footprint(run: RunConfig) -> object:
        return run.parallel.model_dump(), run.precision, run.train.recompute, run.optim.offload

    run, chosen = job.run, resolve_size(job.run)
    if earlier is None or {run.train.microbatch_tokens, run.train.max_microbatch_tokens} != {"auto"}:
        return chosen
    stored = resolve_size(earlier)
    if footprint(earlier) == footprint(run):
        return stored
    # The stored size may not fit in the new layout.
    return MicrobatchSize(min(stored.tokens, chosen.limit), min(stored.limit, chosen.limit))


def with_microbatch_size(job: Job, size: MicrobatchSize) -> Job:
    train = job.run.train.model_copy(update={"microbatch_tokens": size.tokens, "max_microbatch_tokens": size.limit})
    return replace(job, run=job.run.model_copy(update={"train": train}))


def estimate_cost(job: Job) -> CostEstimate:
    """Estimate a step at the job's largest microbatch, leaving aside any growth for a shared prefix."""
    cost = _largest_row_cost(job)
    assert cost.step_tokens
    budget = microbatch_size(job).tokens
    count = max(math.ceil(cost.step_tokens / budget), cost.parallel.pp)
    tokens = max(cost.tokens, math.ceil(cost.step_tokens / count))
    return replace(cost, tokens=tokens, microbatches=count, token_budget=budget)


def warning(job: Job) -> str | None:
    """Return a warning with advice if the job is not expected to fit in memory."""
    cost = estimate_cost(job)
    needed, holder = cost.peak_memory.total, "a GPU"
    if not has_device_memory():
        sharing = local_world_size(job.ranks)
        needed, holder = sum(memory.total for memory in cost.memory) / len(cost.memory) * sharing, "this machine"
    if needed <= memory_bytes():
        return None
    sizes = f"about {needed / GIB:.1f} GiB, and {holder} has {memory_bytes() / GIB:.1f}"
    return f"warning: this layout is not expected to fit: it needs {sizes}.\n{advice(job)}"


def advice(job: Job) -> str:
    """Return a message with the job's estimated memory, and the settings that would lower it."""
    run, cost = job.run, estimate_cost(job)
    memory, experts = cost.peak_memory, job.checkpoint.architecture.experts
    size = microbatch_size(job)
    shorter = f"train.microbatch_tokens (now {size.tokens})" if cost.tokens <= size.limit else "data.max_length"
    if cost.tokens <= size.limit and size.limit > size.tokens:
        shorter += f" and train.max_microbatch_tokens (now {size.limit})"
    for_activations = [] if run.train.recompute else ["train.recompute=true"]
    for_activations += [f"a lower {shorter}", "a higher parallel.cp"]
    if cost.work.tower:
        for_activations.append("a lower data.max_image_tokens")
    if run.online:
        has_share = run.rollout.colocated and has_device_memory()
        for_activations.append("a lower rollout.server.memory" if has_share else "a lower rollout.batch_size")
    for_state = [f"a higher parallel.{'ep' if experts else 'tp'} or parallel.pp"]
    if not run.lora.rank:
        if has_device_memory() and not run.optim.offload:
            for_state.append("optim.offload=true")
        for_state.append("lora.rank=16")
    if run.vision.train == "all":
        for_state.append("vision.train=projector")
    state = memory.total - memory.activations
    return (
        f"A rank's activations take about {memory.activations / GIB:.1f} GiB: try {', '.join(for_activations)}. "
        f"Its weights, gradients and optimizer take {state / GIB:.1f} GiB: try {', '.join(for_state)}. "
        "`megalign plan` lists the layouts that fit."
    )
