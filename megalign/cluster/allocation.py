"""Divide a job's nodes between training and the workers, and work out each worker's arguments."""

import copy
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import yaml

from megalign.bridge.settings import Parallel
from megalign.config.cluster import WorkerPlacement, Workers
from megalign.config.keys import check_keys, validate
from megalign.config.loading import checked_run
from megalign.config.overrides import apply_overrides
from megalign.config.run import RunConfig
from megalign.data.images.processor import ImageProcessor
from megalign.errors import UserError
from megalign.generation.launching.settings import INFERENCE_SERVERS, check_flags
from megalign.hf.checkpoint import HfCheckpoint
from megalign.recipes.ppo.critic import CRITIC
from megalign.serving.settings import FORWARD_PASS_KEYS, IMAGE_KEYS, LOADING_KEYS, TEMPLATE_KEYS
from megalign.training.server_command import server_command

INHERITED = {
    "reward": [*LOADING_KEYS, *FORWARD_PASS_KEYS],
    "critic": [*LOADING_KEYS, *FORWARD_PASS_KEYS, *TEMPLATE_KEYS, "seed", "lora.*", "train.recompute"],
    "policy": [*LOADING_KEYS, *TEMPLATE_KEYS, *IMAGE_KEYS, "rollout.batch_size"],
}
"""The run's keys that each worker inherits, so that it computes what the run itself would have."""


@dataclass(frozen=True)
class SrunStep:
    """One job step, which is one call of `srun` on nodes that no other step uses."""

    nodes: int
    tasks_per_node: int
    image: str | None

    @property
    def tasks(self) -> int:
        return self.nodes * self.tasks_per_node


@dataclass(frozen=True)
class WorkerStep(SrunStep):
    name: str
    program: str
    """Either a kind of `megalign serve`, whose tasks form one worker, or one of `INFERENCE_SERVERS`, for which each
    task is a separate server.
    """
    model: str
    parallel: Parallel
    arguments: list[str]
    """The arguments of `megalign serve`, or the whole command of an inference server."""
    key: str
    """The run's setting that receives this worker's URLs."""


@dataclass(frozen=True)
class Allocation:
    """A run, and the job steps that it needs."""

    given: dict[str, Any]
    """The settings as the user gave them, with a placeholder for each URL that is known only once the job runs."""
    run: RunConfig
    training: SrunStep
    workers: list[WorkerStep]

    @classmethod
    def from_settings(cls, given: dict[str, Any], nodes: int) -> Self:
        given = copy.deepcopy(given)
        keys = _point_settings_at_workers(given)
        run = checked_run(given)
        if run.output is None:
            raise UserError("output is required: add output=FOLDER to the command")
        if run.rollout.colocated and (gpus := run.slurm.gpus_per_node) % run.rollout.server.tp:
            raise UserError(f"rollout.server.tp={run.rollout.server.tp} does not divide slurm.gpus_per_node={gpus}")
        training = SrunStep(nodes, _ranks_per_node(run.parallel, nodes, run.slurm.gpus_per_node), run.slurm.image)
        return cls(given, run, training, [_worker_step(run, name, key) for name, key in keys.items()])

    @property
    def nodes(self) -> int:
        return self.training.nodes + sum(worker.nodes for worker in self.workers)

    @property
    def output(self) -> Path:
        return output_folder(self.run)

    @property
    def settings(self) -> str:
        return yaml.safe_dump(self.given, sort_keys=False, allow_unicode=True)


def output_folder(run: RunConfig) -> Path:
    return Path(str(run.output)).expanduser().absolute()


def _ranks_per_node(parallel: Parallel, nodes: int, gpus: int) -> int:
    """Return one rank per GPU or, on CPUs, the fewest ranks per node that fit the layout and fill the nodes evenly."""
    count = gpus or math.lcm(parallel.ranks_per_replica * (parallel.dp or parallel.min_dp), nodes) // nodes
    try:
        parallel.for_world_size(nodes * count)
    except UserError as error:
        raise UserError(f"{error} (nodes={nodes}, slurm.gpus_per_node={gpus})") from None
    return count


def _point_settings_at_workers(given: dict[str, Any]) -> dict[str, str]:
    """Change the settings in place, so that the run uses the workers that `workers.*` asks for.

    Return, for each worker, the key that receives its URL.
    """
    section = {"workers": given.get("workers") or {}}
    check_keys(section, {"workers": Workers})
    workers = validate(Workers, section["workers"], "workers.")
    keys = {}
    for name, placement in workers:
        if not placement.nodes and placement != WorkerPlacement():
            raise UserError(f"workers.{name}.nodes is required: it says how many nodes that worker gets")
    if workers.policy.nodes:
        keys["policy"] = "rollout.urls"
        apply_overrides(given, ["rollout.urls=http://policy"])
        if given["rollout"].get("engine", "hf") == "hf":
            given["rollout"]["engine"] = "triton"
    if workers.reward.nodes and workers.reward.model and not given.get("rewards"):
        given["rewards"] = workers.reward.model
    run = checked_run(given)
    if workers.reward.nodes:
        index = _served_reward_index(run)
        reward = run.rewards[index]
        keys["reward"] = f"rewards.{index}.source"
        if reward.label or reward.reads:
            raise UserError(f"workers.reward: a worker takes no rewards.label or .reads, which {reward.title} has")
        apply_overrides(given, [f"{keys['reward']}=http://reward"])
        given["rewards"][index]["name"] = reward.title
        apply_overrides(given, [f"workers.reward.model={workers.reward.model or reward.source}"])
    if workers.critic.nodes:
        if not (critic := run.requirements.models.get(CRITIC)):
            raise UserError(f"workers.critic: {run.method} has no critic")
        prefix = critic.section
        keys["critic"] = f"{prefix}.url"
        apply_overrides(given, [f"{prefix}.url=http://critic", f"{prefix}.model=null", f"{prefix}.layers=null"])
        if model := workers.critic.model or critic.name:
            apply_overrides(given, [f"workers.critic.model={model}"])
        if layers := critic.layers:
            apply_overrides(
                given, [_argument("workers.critic.args", [f"critic.layers={layers}", *workers.critic.args])]
            )
    return keys


def _served_reward_index(run: RunConfig) -> int:
    """Return the index in `run.rewards` of the reward that the worker serves.

    In a run's stored `config.yaml`, that reward's source is an earlier worker's URL, and `workers.reward.model` names
    the model.
    """
    model = run.workers.reward.model
    matches = [index for index, reward in enumerate(run.rewards) if reward.source == model]
    kind = "worker" if model else "classifier"
    matches = matches or [index for index, reward in enumerate(run.rewards) if reward.kind == kind]
    if len(matches) != 1:
        raise UserError("workers.reward serves one reward model of `rewards`: say which with workers.reward.model")
    return matches[0]


def _worker_step(run: RunConfig, name: str, key: str) -> WorkerStep:
    placement: WorkerPlacement = getattr(run.workers, name)
    if name == "policy" and run.rollout.engine in INFERENCE_SERVERS:
        return _inference_server_step(run, placement, key)
    model, parallel, gpus = placement.model or run.model, placement.parallel, run.slurm.gpus_per_node
    try:
        ranks = _ranks_per_node(parallel, placement.nodes, gpus)
    except UserError as error:
        raise UserError(f"workers.{name}.{error}") from None
    overrides = {"model": model} | {
        f"parallel.{key}": size for key, size in parallel.model_dump(exclude_defaults=True).items()
    }
    if name == "critic":
        overrides["output"] = str(output_folder(run) / "critic")
    arguments = [*(_argument(*item) for item in (overrides | _inherited(run, name)).items()), *placement.args]
    image = placement.image or run.slurm.image
    return WorkerStep(placement.nodes, ranks, image, name, name, model, parallel, arguments, key)


def _inference_server_step(run: RunConfig, placement: WorkerPlacement, key: str) -> WorkerStep:
    """Return the step that has a vLLM or SGLang server for every `tp` GPUs or, on CPUs, for every node."""
    engine, parallel, gpus = run.rollout.engine, placement.parallel, run.slurm.gpus_per_node
    if parallel != Parallel(tp=parallel.tp) or (gpus or 1) % parallel.tp:
        raise UserError(f"workers.policy.parallel: {engine} takes only a tp that divides slurm.gpus_per_node={gpus}")
    try:
        check_flags(placement.args)
    except ValueError as error:
        raise UserError(f"workers.policy.args: {error}") from None
    model = placement.model or run.model
    path = os.path.expanduser(model)  # noqa: PTH111 (`Path` would drop the ./ of a folder's name)
    command = server_command(
        run, path, parallel.tp, gpus > 0, arguments=placement.args, image_processor=_image_processor(run)
    )
    words = ["env", *(f"{name}={value}" for name, value in command.variables.items()), *command.words]
    servers = gpus // parallel.tp or 1
    return WorkerStep(placement.nodes, servers, placement.image, "policy", engine, model, parallel, words, key)


def _image_processor(run: RunConfig) -> ImageProcessor | None:
    """Return the model's processor if the run sets a resolution for images, which its servers then need too."""
    # `check_job` reports a model that cannot be opened, unless an earlier job is still to write it.
    with suppress(UserError):
        if run.data.max_image_tokens:
            return HfCheckpoint.open(run.model, run.trust_remote_code).image_processor
    return None


def _inherited(run: RunConfig, name: str) -> dict[str, Any]:
    """Return the settings, by dotted key, that this worker inherits and that differ from their defaults."""
    flat: dict[str, Any] = {}
    for section, value in run.model_dump(mode="json", exclude_defaults=True).items():
        flat |= {f"{section}.{key}": value[key] for key in value} if isinstance(value, dict) else {section: value}
    return {key: value for key, value in flat.items() if any(fnmatchcase(key, each) for each in INHERITED[name])}


def _argument(key: str, value: Any) -> str:
    """Return a `key=value` argument, with the value as one line of YAML."""
    if not isinstance(value, str):
        value = yaml.safe_dump(value, default_flow_style=True, width=math.inf).removesuffix("...\n").strip()
    return f"{key}={value}"
