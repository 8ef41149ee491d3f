"""Whether a job fits this machine's memory, and what would help if it does not."""

import math
from dataclasses import replace

from megalign.engine.tree import walk
from megalign.platform import ranks
from megalign.platform.device import dtype_of, has_own_memory, memory_bytes
from megalign.training.cost import Cost, Workload
from megalign.training.job import Job

GIB = 2**30


def cost_of(job: Job) -> Cost:
    """At the job's largest microbatch."""
    run, parallel, element = job.run, job.run.parallel, dtype_of(job.run.precision).itemsize
    new = run.rollout.max_new_tokens * run.online
    longest = job.data.train.largest()
    row = new + sum(len(longest[index].tokens) - shared for index, shared in walk(longest, run.train.share_prefixes))
    teacher = job.teacher.checkpoint.architecture if job.teacher else None
    work = Workload.of(run, job.checkpoint.architecture, element, has_own_memory(), job.ranks, row, teacher)
    # New tokens make LoRA train the embedding and the head too.
    work = replace(work, adapters=job.blueprint.adapters)
    tokens = sum(len(sample.tokens) + new * run.rollout.samples for group in job.batch(1) for sample in group)
    step = tokens / (parallel.dp or 1)
    count = max(math.ceil(step / run.train.microbatch_tokens), parallel.pp)
    return Cost(work, parallel, max(row, math.ceil(step / count)), count, run.train.recompute, run.optim.offload)


def warning(job: Job) -> str | None:
    cost = cost_of(job)
    needed, place = cost.fullest.total, "a GPU"
    if not has_own_memory():
        sharing = ranks.on_this_machine(job.ranks)
        needed, place = sum(memory.total for memory in cost.memory) / len(cost.memory) * sharing, "this machine"
    if needed <= memory_bytes():
        return None
    sizes = f"about {needed / GIB:.1f} GiB, and {place} has {memory_bytes() / GIB:.1f}"
    return f"warning: this layout is not expected to fit: it needs {sizes}.\n{advice(job)}"


def advice(job: Job) -> str:
    run, cost = job.run, cost_of(job)
    memory, experts = cost.fullest, job.checkpoint.architecture.experts
    shorter = "train.microbatch_tokens" if cost.tokens <= run.train.microbatch_tokens else "data.max_length"
    for_activations = ["train.recompute=true"] * (not run.train.recompute) + [
        f"a lower {shorter}",
        "a higher parallel.cp",
    ]
    for_state = [f"a higher parallel.{'ep' if experts else 'tp'} or parallel.pp"]
    if not run.lora.rank:
        for_state += ["optim.offload=true"] * (has_own_memory() and not run.optim.offload) + ["lora.rank=16"]
    for_activations += ["a lower rollout.batch_size"] * run.online
    state = memory.total - memory.activations
    return (
        f"A rank's activations take about {memory.activations / GIB:.1f} GiB: try {', '.join(for_activations)}. "
        f"Its weights, gradients and optimizer take {state / GIB:.1f} GiB: try {', '.join(for_state)}. "
        "`megalign plan` lists the layouts that fit."
    )
