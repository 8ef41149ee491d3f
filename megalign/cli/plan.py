from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from megalign.cli.arguments import Overrides, Source
from megalign.errors import MegalignError, UserError

if TYPE_CHECKING:
    from megalign.engine.cost import CostEstimate
    from megalign.planning.search import LayoutSearch

GIB = 2**30
MAX_GPUS = 2**17
IMAGE_SIDE, LARGE_IMAGE_SIDE = 1024, 8192
"""The assumed width and height of an image: by default, and where `data.max_image_tokens` limits its tokens."""
HEADINGS = [
    "settings",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "total",
    "host",
    "microbatch",
    "bubble",
    "seconds",
    "traffic",
]


def plan(
    source: Source,
    gpus: Annotated[int, typer.Option(min=1, max=MAX_GPUS, help="The total number of GPUs.")],
    overrides: Overrides = None,
    memory: Annotated[float, typer.Option(help="Each GPU's memory, in GiB.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="GPUs in a node, joined by a fast link.")] = 8,
    host_memory: Annotated[float, typer.Option(help="Each node's CPU memory, in GiB.")] = 2048,
    top: Annotated[int, typer.Option(min=1, help="Layouts to show.")] = 5,
    images: Annotated[
        int | None,
        typer.Option(min=0, help="Images in a row; by default 1 with vision.train or data.max_image_tokens, else 0."),
    ] = None,
) -> None:
    """List the layouts that fit, best first. Needs only the model's config. Exits 1 if none does."""
    from megalign.config.loading import load_run

    run = load_run(source, overrides or [], needs_data=False)
    if not 0 < memory < 1e6:
        raise UserError(f"--memory is a GPU's memory in GiB, such as 80, not {memory}")
    if not 0 < host_memory < 1e6:
        raise UserError(f"--host-memory is a node's memory in GiB, such as 1024, not {host_memory}")

    from megalign.data.images.image import Image
    from megalign.engine.sizing import USABLE
    from megalign.hf.checkpoint import HfCheckpoint
    from megalign.planning.search import Cluster, LayoutSearch
    from megalign.training.memory import describe_tower
    from megalign.training.models import open_extra

    head = run.requirements.reward_head
    model = replace(HfCheckpoint.open(run.model, scalar_head=bool(head)), reward_head=head)
    extras = {role: open_extra(run, extra) for role, extra in run.requirements.local_models.items()}
    tower, image_limit = None, run.data.max_image_tokens
    if images is None:
        images = 1 if run.vision.train != "none" or image_limit else 0
    if images or run.vision.train != "none":
        side = LARGE_IMAGE_SIDE if image_limit else IMAGE_SIDE
        tokens = model.image_processor.layout(Image(b"", (side, side), image_limit, b"")).tokens if images else 0
        tower = describe_tower(run, model, extras.values(), tokens, run.train.batch_size * images * tokens)
    cluster = Cluster(gpus, memory * GIB, gpus_per_node, host_memory * GIB)
    others = {role: extra.architecture for role, extra in extras.items()}
    search = LayoutSearch(run, model.architecture, cluster, others, tower)
    costs = search.costs()
    precision = "bf16" if run.precision == "auto" else run.precision
    print(f"{run.method} of {run.model} in {precision} on {gpus} GPUs of {memory:g} GiB, {USABLE:.0%} of it usable")
    print(f"a step is {run.train.batch_size} rows of {search.row_tokens:,} tokens (train.batch_size, data.max_length)")
    if tower:
        print(
            f"a row's tokens include {images} x {tower.largest_image:,} for images (--images, data.max_image_tokens), "
            f"with vision.train={run.vision.train}"
        )
    fitting = search.fitting(costs, top)
    smallest = min(costs, key=lambda cost: cost.peak_memory.total)
    rows = [HEADINGS, *(row(search, cost) for cost in fitting or [smallest])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *figures, last in rows:
        print(first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last, sep="  ")
    print(
        "These are estimates: GiB on the fullest GPU and in a node's host memory, the tokens in a microbatch, the "
        "seconds of a step on H100s, and the GiB that a rank sends in a step."
    )
    if model.vision and not tower:
        print("The rows are taken to be text alone. --images N adds the vision tower.")
    if not fitting:
        raise MegalignError(
            "no layout fits, and the one above is the smallest: try more GPUs, shorter rows or lora.rank, and check "
            "--host-memory"
        )


def row(search: "LayoutSearch", cost: "CostEstimate") -> list[str]:
    """Return the table's cells for one layout, in the order of `HEADINGS`."""
    sizes = {key: getattr(cost.parallel, key) for key in ("tp", "pp", "vpp", "cp", "ep", "dp")}
    settings = [f"parallel.{key}={size}" for key, size in sizes.items() if size > 1 or key == "dp"]
    if cost.recompute:
        settings.append("train.recompute=true")
    if cost.offload:
        settings.append("optim.offload=true")
    memory = cost.peak_memory
    parts = memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.total
    traffic = ", ".join(f"{kind} {size / GIB:,.1f}" for kind, size in cost.traffic.items() if size)
    sizes_in_gib = [f"{part / GIB:.1f}" for part in (*parts, search.host_memory(cost))]
    timing = [f"{cost.tokens:,}", f"{cost.bubble:.0%}", f"{search.seconds(cost):.1f}"]
    return [" ".join(settings), *sizes_in_gib, *timing, traffic or "none"]
