"""The step and the clipped loss that all policy-gradient methods share. Each method defines its own advantages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megalign.data.sample import Group, Sample, flatten_groups
from megalign.engine.loss import Loss, LossFunction, Outputs
from megalign.recipes.advantages import FloatArray
from megalign.recipes.online import OnlineRecipe, singleton_groups
from megalign.recipes.recipe import COUNTS, NO_UPDATE, RecipeModel, Resources, StepInfo
from megalign.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from megalign.engine.batch import Batch
    from megalign.rollout.rollout import Rollout


class PolicyGradientSettings(Settings):
    kl: NonNegativeFloat = 0.0
    """The KL coefficient (beta). At 0, no reference model runs. `ppo` and `reinforce++` subtract
    `kl * (log policy - log reference)` from each token's reward instead of adding a term to the loss. See
    docs/online.md#the-loss."""
    entropy: NonNegativeFloat = 0.0
    """The coefficient of the entropy bonus, on the mean entropy of a token."""
    loss: Literal["ppo", "cispo"] = "ppo"
    """The policy loss. `ppo` is the clipped objective, in which a clipped token has no gradient. `cispo` weights each
    token's log-prob by its clipped ratio, so that every token keeps one. See docs/online.md#the-loss."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The lower clip range (epsilon): the probability ratio is clipped at `1 - clip_low`."""
    clip_high: PositiveFloat | None = None
    """The upper clip range: the ratio is clipped at `1 + clip_high`. By default, it equals `clip_low`."""
    ratio: Literal["token", "sequence"] = "token"
    """The level of the probability ratio. With `token`, each token has its own. `sequence` is GSPO: all of an answer's
    tokens use `exp(mean log-ratio)`."""
    denominator: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """How the token losses are averaged. `dapo` divides by the update's tokens. `grpo` averages over each answer's
    tokens, and then over the answers. `dr_grpo` divides by `answers * rollout.max_new_tokens`."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """The upper limit of the importance weight `w = p_trainer / p_sampler`, which corrects for the difference between
    the sampler and the trainer. `null` turns that correction off. See docs/online.md#the-importance-weight."""
    importance_floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The lower limit of the importance weight."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """What happens to an importance weight outside its limits: `truncate` sets it to the limit, and `mask` to 0."""
    importance_level: Literal["token", "sequence"] = "token"
    """With `token`, each token has its own importance weight. With `sequence`, all of an answer's tokens use the
    product of theirs."""
    minibatches: PositiveInt = 1
    """The number of minibatches that a rollout's answers are split into, in order. Each is one update."""
    epochs: PositiveInt = 1
    """The number of passes over a rollout's minibatches (PPO epochs). A step of one update needs no forward pass for
    the old log-probs, unless it has dropout or a KL in its rewards."""

    @model_validator(mode="after")
    def _check_importance_keys(self) -> Self:
        for key in ("importance_floor", "importance_mode", "importance_level"):
            if self.importance_cap is None and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} needs an importance_cap, since null turns the whole correction off")
        return self


class PolicyGradient(OnlineRecipe):
    """The base class of the methods that sample answers, score them, and optimise PPO's clipped objective."""

    section: ClassVar[type[Settings]] = PolicyGradientSettings

    def __init__(self, settings: Any, model: RecipeModel, resources: Resources) -> None:
        super().__init__(settings, model, resources)
        # Wrapping it here covers a subclass's own loss, whoever calls it.
        self.loss = _with_old_logprobs(self.loss)  # type: ignore[method-assign, assignment]

    @classmethod
    def runs_reference(cls, settings: Any) -> bool:
        return super().runs_reference(settings) and settings.kl > 0

    def advantages(self, rewards: list[FloatArray]) -> list[FloatArray]:
        """Turn the rewards into advantages. Both lists have an [answers] array for each prompt of the step."""
        return rewards

    def per_token(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples to train on. A method with per-token credit replaces their `advantages` here."""
        return samples

    @property
    def kl_in_loss(self) -> float:
        """The coefficient of the loss's KL term. It is 0 for a method that subtracts the KL from its rewards."""
        return self.settings.kl

    @property
    def outputs(self) -> dict[str, Any]:
        return {"temperature": self.rollout.temperature, "entropy": True}

    @property
    def needs_old_logprobs(self) -> bool:
        """Whether the old log-probs need a forward pass.

        In a single update without dropout, they are the current ones. But a KL in the rewards needs them before that
        update begins.
        """
        kl_in_rewards = bool(self.settings.kl and not self.kl_in_loss)
        return self.settings.minibatches * self.settings.epochs > 1 or self.resources.has_dropout or kl_in_rewards

    def collect(self, rows: Sequence[Group], step: StepInfo) -> tuple["Rollout", Sequence[Group], dict[str, float]]:
        """Sample a step's answers. Return the rollout, one batch of its groups to prepare, and its metrics."""
        rollout, metrics = self.sampler.rollout(rows, step.number)
        return rollout, rollout.groups(), metrics

    def batch_size(self, rows: Sequence[Group], step: StepInfo) -> int:
        """Return the number of prompts that the step trains on if none is left out."""
        return len(rows)

    def step(self, rows: Sequence[Group], step: StepInfo) -> dict[str, float]:
        rollout, groups, metrics = self.collect(rows, step)
        groups = self.without_stale_tokens(self.prepare(groups))
        self.sampler.save(rollout, step.number, flatten_groups(groups))
        metrics["trained"] = len(groups) / (self.batch_size(rows, step) * self.rollout.samples)
        if not groups:
            return NO_UPDATE | metrics | self.measure_gaps(rollout.samples())
        if self.needs_old_logprobs:
            metrics |= self.measure_gaps(flatten_groups(groups))
        minibatches = np.array_split(range(len(groups)), min(self.settings.minibatches, len(groups)))
        updates = [
            self.update([groups[index] for index in minibatch], step)
            for _ in range(self.settings.epochs)
            for minibatch in minibatches
        ]
        sums = {name: sum(update[name] for update in updates) for name in updates[0]}
        return {name: total if name in COUNTS else total / len(updates) for name, total in sums.items()} | metrics

    def update(self, groups: Sequence[Group], step: StepInfo) -> dict[str, float]:
        metrics = self.run_loss(self.model.forward_backward, groups)
        return metrics | {"grad_norm": self.model.step(step.lr)}

    def run_loss(self, call: Any, groups: Sequence[Group]) -> dict[str, float]:
        """Run the loss through `call`, which is the model's `forward_backward` or `evaluate`.

        This pass also measures and checks `logprob_gap`, unless the pass for the old log-probs has done so.
        """
        if self.needs_old_logprobs:
            return call(groups, self.loss, **self.outputs)

        samples = flatten_groups(groups)

        def loss_with_gap(out: Outputs, batch: "Batch") -> Loss:
            loss = self.loss(out, batch)
            gaps = (out.logprobs - batch["sampler_logprobs"]).abs()
            is_fresh = batch["versions"] == self.version if "versions" in samples[0].values else batch.mask
            fresh, stale = batch.token_mean(gaps.where(is_fresh, 0)), batch.token_mean(gaps.where(~is_fresh, 0))
            return Loss(loss.value, **loss.metrics, fresh_gap=fresh, stale_gap=stale)

        metrics, tokens = call(groups, loss_with_gap, **self.outputs), sum(sample.scored for sample in samples)
        fresh_sum, stale_sum = metrics.pop("fresh_gap") * tokens, metrics.pop("stale_gap") * tokens
        return metrics | self.gap_metrics(samples, fresh_sum, stale_sum)

    def without_stale_tokens(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Leave the tokens that are older than `rollout.max_staleness` out of the loss and its denominators.

        They stay in the context. This follows `prepare`, so rewards, baselines and GAE see the whole answers.
        """
        if not (limit := self.rollout.max_staleness):
            return groups
        cut = [[_scoring_only(sample, self.staleness(sample) <= limit) for sample in group] for group in groups]
        return [kept for group in cut if (kept := [sample for sample in group if sample.scored])]

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Attach advantages and the log-probs that the loss needs, and put each sample in a group of its own."""
        rewards = [np.array([self.reward_of(sample) for sample in group]) for group in groups]
        samples = [
            sample.with_values(advantages=np.full(sample.scored, advantage, np.float32))
            for group, advantages in zip(groups, self.advantages(rewards) if groups else [], strict=True)
            for sample, advantage in zip(group, advantages, strict=True)
            if not self.is_masked(sample)
        ]
        if samples and self.settings.kl:
            samples = self.with_logprobs(samples, "reference_logprobs", "reference")
        if samples and self.needs_old_logprobs:
            samples = self.with_logprobs(samples, "old_logprobs")
        return singleton_groups(self.per_token(samples)) if samples else []

    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        """Return w * policy loss + beta * KL, averaged, minus the entropy bonus.

        With A the advantage, PPO's policy loss is -min(ratio * A, clip(ratio) * A), and that of CISPO (MiniMax, 2025)
        is -stop_gradient(clip(ratio)) * A * log-prob. w is the importance weight, and the KL is Schulman's k3.
        """
        settings, advantages = self.settings, batch["advantages"]
        log_ratio = out.logprobs - batch["old_logprobs"]
        if settings.ratio == "sequence":
            log_ratio = log_ratio.sum(-1, keepdim=True) / batch.mask.sum(-1, keepdim=True)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - settings.clip_low, 1 + (settings.clip_high or settings.clip_low))
        if settings.loss == "cispo":
            losses = -clipped_ratio.detach() * advantages * out.logprobs
            is_clipped = (clipped_ratio != ratio).expand_as(losses)
        else:
            unclipped, clipped = -advantages * ratio, -advantages * clipped_ratio
            losses, is_clipped = unclipped.maximum(clipped), clipped > unclipped
        metrics = {"entropy": batch.token_mean(out.entropy), "clipped": batch.token_mean(is_clipped)}
        if settings.importance_cap:
            weights, is_outside = self.importance_weights(batch)
            losses = losses * weights
            metrics["importance_clipped"] = batch.token_mean(is_outside)
        if settings.kl:
            reference_log_ratio = batch["reference_logprobs"] - out.logprobs
            kl = reference_log_ratio.expm1() - reference_log_ratio
            metrics["kl"] = batch.token_mean(kl)
            losses = losses + self.kl_in_loss * kl
        return Loss(self.average(losses, batch) - settings.entropy * metrics["entropy"], **metrics)

    def importance_weights(self, batch: "Batch") -> tuple["Tensor", "Tensor"]:
        """Return w = p_trainer / p_sampler after its limits, and where it was outside them. Both are like the mask."""
        settings = self.settings
        log_weights = (batch["old_logprobs"] - batch["sampler_logprobs"]).where(batch.mask, 0)
        if settings.importance_level == "sequence":
            log_weights = log_weights.sum(-1, keepdim=True).expand_as(log_weights)
        weights = log_weights.exp()
        truncated = weights.clamp(settings.importance_floor, settings.importance_cap)
        is_outside = truncated != weights
        return truncated.where(~is_outside, 0) if settings.importance_mode == "mask" else truncated, is_outside

    def average(self, losses: "Tensor", batch: "Batch") -> "Tensor":
        """Reduce [samples, scored tokens] `losses` to a scalar, as the `denominator` setting says."""
        if self.settings.denominator == "dapo":
            return batch.token_mean(losses)
        lengths = batch.mask.sum(-1) if self.settings.denominator == "grpo" else self.rollout.max_new_tokens
        return batch.sample_mean(losses.where(batch.mask, 0).sum(-1) / lengths)


def _scoring_only(sample: Sample, keep: NDArray[np.bool_]) -> Sample:
    """Return the sample with only those scored tokens at which `keep`, [scored tokens], is true."""
    if keep.all():
        return sample
    mask = sample.mask.copy()
    mask[sample.mask] = keep
    values = {name: value[keep] if value.ndim else value for name, value in sample.values.items()}
    return Sample(sample.tokens, mask, values, sample.forks, sample.experts, sample.images)


def _with_old_logprobs(loss: LossFunction) -> LossFunction:
    """Always provide `batch["old_logprobs"]`. In a step's only update they equal the current log-probs, detached."""

    def wrapped(out: Outputs, batch: "Batch") -> Loss:
        batch.set_default("old_logprobs", out.logprobs.detach())
        return loss(out, batch)

    return wrapped
