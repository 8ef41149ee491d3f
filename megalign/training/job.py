"""Prepare a run: find its models, check its layout and tokenise its data. All that can fail early fails here."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from megalign.bridge.layout import check_blocks
from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.settings import Lora, Parallel, Vision
from megalign.config.run import RunConfig
from megalign.data.dataset import Dataset
from megalign.data.order import BatchOrder
from megalign.data.prompts import group_prompts
from megalign.data.sample import Group, flatten_groups
from megalign.errors import UserError
from megalign.hf.checkpoint import HfCheckpoint, stored_reward_head
from megalign.platform import ranks
from megalign.platform.device import gpu_count
from megalign.recipes.requirements import POLICY, ExtraModel, Phase
from megalign.rewards.scoring import check_rewards
from megalign.rollout.settings import GAP_LIMITS
from megalign.tools.settings import ToolSettings
from megalign.tools.toolbox import Toolbox
from megalign.training.data import RunData, load_data
from megalign.training.models import check_same_ids, open_extra, open_model, open_policy
from megalign.training.run_folder import RunFolder

CHECKED_ROWS = 32
"""The number of each set's rows on whose images two models' processors are compared."""


def count_ranks(parallel: Parallel) -> int:
    """Return the number of ranks that a launcher has started, or else the number to start on this machine."""
    if ranks.launched():
        return ranks.world_size()
    gpus = gpu_count()
    count = parallel.ranks_per_replica * (parallel.dp or max(parallel.min_dp, gpus // parallel.ranks_per_replica))
    if 0 < gpus < count:
        raise UserError(f"parallel: this layout needs {count} GPUs, and this machine has {gpus}")
    return count


@dataclass(frozen=True)
class ScheduledPhase:
    """A phase of a run, with its data and its range of steps."""

    definition: Phase | None
    """The recipe's description of the phase. It is None if the recipe has no phases, and this one is the whole run."""
    data: Dataset
    order: BatchOrder
    steps_before: int
    steps: int

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    @property
    def data_key(self) -> str:
        """The name of its data in messages, and among a checkpoint's fingerprints."""
        return f"data of {self.definition.name}" if self.definition else "data.train"


@dataclass(frozen=True)
class Job:
    """A run that has passed its checks. It holds no weights, so it can be sent to the ranks."""

    run: RunConfig
    """The run's settings, with `precision` and `parallel.dp` resolved."""
    ranks: int
    specs: dict[str, ModelSpec]
    """The policy and the recipe's other local models, by role."""
    reference: HfCheckpoint
    data: RunData

    @classmethod
    def prepare(cls, run: RunConfig, layers: int | None = None, count: int | None = None, weights: bool = True) -> Self:
        """Check a run, and fetch its weights unless `weights` is false.

        `layers` keeps only that many layers of each model. `count` is the number of ranks of a job that will run
        elsewhere.
        """

        def shortened(checkpoint: HfCheckpoint) -> HfCheckpoint:
            return checkpoint.first_layers(layers) if layers else checkpoint

        count, start, extras = count or count_ranks(run.parallel), _starting_model(run), run.requirements.local_models
        parallel, checkpoint = run.parallel.for_world_size(count), shortened(open_policy(run, start))
        run.moe.check(checkpoint.architecture.experts is not None)
        if run.online and run.rollout.router_replay and not checkpoint.architecture.experts:
            raise UserError(f"rollout.router_replay is for a mixture of experts, but {run.model} is a dense model")
        check_blocks(checkpoint.architecture, run.quantize.format, parallel.tp)
        others = {role: shortened(open_extra(run, model)) for role, model in extras.items()}
        frozen = [others[role] for role, model in extras.items() if not model.optim]
        kernels = run.kernels.unfused() if run.quantize.format else run.kernels
        policy = replace(
            ModelSpec(checkpoint, parallel, run.precision, run.train.recompute, run.lora, kernels, run.seed),
            vision=run.vision,
            new_tokens=start != run.model and bool(run.data.chat_template and open_model(run, run.model).added),
            other_model_has_experts=bool(frozen) and any(each.architecture.experts for each in [checkpoint, *frozen]),
        ).checked()
        data = load_data(run, checkpoint)
        _check_rewards_and_tools(run, checkpoint, data)
        policy = replace(policy, checkpoint=_with_tower_kept(run, checkpoint, data))
        for role, other in others.items():
            _check_same_image_tokens(role, other, checkpoint, data)
        specs = {role: _extra_spec(role, extras[role], other, policy, weights) for role, other in others.items()}
        policy = policy.with_weights() if weights else policy
        reference, reference_name = policy.checkpoint, run.reference or run.model
        if reference_name != start and run.requirements.reference:
            reference = shortened(open_model(run, reference_name))
            _check_same_image_tokens("reference", reference, checkpoint, data)
            reference = reference.as_reference_of(policy.checkpoint) if weights else reference
        resolved = run.model_copy(update={"parallel": parallel, "precision": policy.precision})
        return cls(resolved, count, {POLICY: policy, **specs}, reference, data)

    @property
    def spec(self) -> ModelSpec:
        return self.specs[POLICY]

    @property
    def checkpoint(self) -> HfCheckpoint:
        return self.spec.checkpoint

    @property
    def trained_specs(self) -> dict[str, ModelSpec]:
        """The local models that have an optimizer, by role. Every checkpoint holds their state."""
        extras = self.run.requirements.models
        return {role: spec for role, spec in self.specs.items() if role == POLICY or extras[role].optim}

    @property
    def tools(self) -> ToolSettings:
        return self.run.recipe if isinstance(self.run.recipe, ToolSettings) else self.run.rollout

    @property
    def inputs(self) -> dict[str, Dataset | HfCheckpoint]:
        """The data and the models that must be unchanged when the run resumes, by the key that names each."""
        sources: dict[str, Dataset | HfCheckpoint] = {phase.data_key: phase.data for phase in self.phases}
        sources |= {f"data.{name.replace('/', '.', 1)}": data for name, data in self.data.evals.items()}
        sources |= {role or "model": spec.checkpoint for role, spec in self.specs.items()}
        if self.run.reference or self.reference != self.checkpoint:
            sources["reference"] = self.reference
        return sources

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {key: source.fingerprint() for key, source in self.inputs.items()}

    @cached_property
    def phases(self) -> list[ScheduledPhase]:
        run, phases, steps_before = self.run, list[ScheduledPhase](), 0
        for definition, data in zip(run.requirements.phases or [None], self.data.training.values(), strict=True):
            order = data.order(run.train.batch_size, run.data.shuffle, run.seed)
            steps = run.train.steps or math.ceil(round(run.train.epochs * order.steps_per_epoch, 6)) or 1
            phases.append(
                ScheduledPhase(
                    definition, data, order, steps_before, 0 if definition and not definition.trains else steps
                )
            )
            steps_before = phases[-1].last_step
        return phases

    @property
    def steps(self) -> int:
        return self.phases[-1].last_step if self.run.trains else 0

    @property
    def max_logprob_gap(self) -> float:
        return self.run.rollout.max_gap or GAP_LIMITS["quantised" if self.run.quantize.format else self.run.precision]

    def batch(self, step: int) -> list[Group]:
        """Return the rows of a step, counted from 1 over the whole run."""
        phase = next((phase for phase in self.phases if step <= phase.last_step), self.phases[-1])
        return [phase.data[index] for index in phase.order.batch(step - phase.steps_before)]

    def describe(self) -> str:
        run = self.run
        lora = f" with LoRA of rank {run.lora.rank}" if run.lora.rank else ""
        return f"{run.method} of {self.checkpoint.name}{lora} in {run.precision}, {run.parallel.describe()}"


def _starting_model(run: RunConfig) -> str:
    """Return the model to start from. A run that skips its first phases takes the model of the last skipped one."""
    first = next(iter(run.requirements.phases), None)
    if not (first and first.previous_folder):
        return run.model
    if run.output and (earlier := RunFolder(run).phase_model(first.previous_folder)).is_dir():
        return str(earlier)
    if run.requirements.reference and not run.reference:
        raise UserError(
            f"{first.name} starts from the model in OUTPUT/{first.previous_folder}/model, which is not there. "
            "Put it there, or give it as model, and the starting model as reference"
        )
    return run.model


def _check_rewards_and_tools(run: RunConfig, policy: HfCheckpoint, data: RunData) -> None:
    if run.online:
        # This raises if the model has no stop token.
        policy.stop_tokens()
        check_rewards(run.rewards, (group_prompts([row])[0] for rows in data.named().values() for row in rows))
    elif isinstance(run.recipe, ToolSettings):
        with closing(Toolbox(run.recipe)) as toolbox:
            toolbox.schemas()


def _with_tower_kept(run: RunConfig, checkpoint: HfCheckpoint, data: RunData) -> HfCheckpoint:
    """Make a reward model that is given images keep its vision tower, and record the images' resolution."""
    head = checkpoint.reward_head
    if not head or not (data.has_images or checkpoint.keeps_vision or run.vision.train != "none"):
        return checkpoint
    # Further training on text alone leaves the resolution as it was.
    earlier = None if data.has_images else stored_reward_head(checkpoint.config, checkpoint.name)
    head = head.model_copy(update={"max_image_tokens": (earlier or run.data).max_image_tokens})
    return replace(checkpoint, keeps_vision=True, reward_head=head)


def _check_same_image_tokens(role: str, other: HfCheckpoint, policy: HfCheckpoint, data: RunData) -> None:
    """Refuse a model that reads the policy's token ids, but has no tower or gives an image other tokens."""
    if not data.has_images or other.folder == policy.folder:
        return
    rows = [row for each in data.named().values() for row in [each.largest(), *each.evenly_spaced(CHECKED_ROWS)]]
    try:
        processors = other.image_processor, policy.image_processor
        for image in {span.image for sample in flatten_groups(rows) for span in sample.images}:
            theirs, ours = (processor.layout(image) for processor in processors)
            if (theirs.text, theirs.grid) != (ours.text, ours.grid):
                raise UserError(
                    f"{other.name} must have the model's image processor, since it reads the same ids, but it gives "
                    f"an image of {image.size[0]} x {image.size[1]} other tokens ({theirs.tokens} and {ours.tokens})"
                )
    except UserError as error:
        raise UserError(f"the rows have images, which the {role} has to read too: {error}") from None


def _extra_spec(role: str, model: ExtraModel, checkpoint: HfCheckpoint, policy: ModelSpec, weights: bool) -> ModelSpec:
    if model.name:
        check_same_ids(role, checkpoint, policy.checkpoint)
    if not model.value_head:
        # Models of one family often pad their vocabularies to different sizes.
        checkpoint = checkpoint.resized(policy.checkpoint.config.vocab_size)
    try:
        spec = replace(policy, checkpoint=checkpoint, lora=extra_lora(model, policy.lora), vision=Vision()).checked()
        return spec.with_weights() if weights else spec
    except UserError as error:
        raise UserError(f"the {role}: {error}") from error


def extra_lora(model: ExtraModel, lora: Lora) -> Lora:
    """Return an extra model's LoRA settings. A trained one gets the policy's adapters, but not its `lora.full`."""
    return lora.model_copy(update={"full": ()}) if model.optim else Lora()
