"""The base class of the methods that generate their own answers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from megalign.data.sample import Group, Sample
from megalign.errors import RolloutError, UserError
from megalign.recipes.recipe import Recipe, RecipeModel, Resources
from megalign.recipes.requirements import POLICY, Requirements
from megalign.rollout.settings import RolloutSettings

if TYPE_CHECKING:
    from megalign.rollout.rollout import Rollout
    from megalign.rollout.sampler import Sampler

MIN_GAP_TOKENS = 32
"""If fewer of a step's tokens are fresh, the check of `logprob_gap` divides their summed gaps by this number instead.

A token is fresh if the current weights have sampled it. In low precision, a single token's gap can be over a limit that
is meant for a mean.
"""


class OnlineRecipe(Recipe):
    """A method whose rows are prompts.

    Each group that reaches `prepare` holds one prompt's answers, which have the values `reward`, `cut_off`,
    `characters` and `sampler_logprobs`, and `acc` if a reward gives it. Asynchronous rollouts add `versions`, which
    has the version of the weights that sampled each token.
    """

    lr = 1e-6
    uses_reference = True
    samples: ClassVar[int] = 8
    """The default of `rollout.samples`."""

    def __init__(self, settings: Any, model: RecipeModel, resources: Resources) -> None:
        super().__init__(settings, model)
        self.resources, self.rollout = resources, resources.rollout

    @classmethod
    def create(cls, settings: Any, resources: Resources) -> Self:
        return cls(settings, resources.models[POLICY], resources)

    @classmethod
    def requirements(cls, settings: Any) -> Requirements:
        return Requirements("prompt", cls.uses_reference)

    @classmethod
    def compares_answers(cls, settings: Any) -> bool:
        """Return whether the method needs at least two answers to a prompt in order to learn from it."""
        return False

    @classmethod
    def uses_rewards(cls) -> bool:
        """Return whether the method depends on rewards at all. If not, they are optional and only reported."""
        return True

    @classmethod
    def needs_rewards(cls, settings: Any) -> bool:
        """Return whether training needs rewards with these settings, even if there is no evaluation."""
        return True

    @classmethod
    def check(cls, settings: Any, rollout: RolloutSettings) -> None:
        """Raise a `UserError` if the method's settings conflict with the `rollout` settings."""
        if rollout.samples == 1 and cls.compares_answers(settings):
            raise UserError("rollout.samples=1: this method compares a prompt's answers, so it needs at least 2")
        if rollout.max_staleness and not getattr(settings, "importance_cap", None):
            raise UserError(
                "rollout.max_staleness needs the importance correction: reinforce, grpo or ppo, with an importance_cap"
            )

    @property
    def sampler(self) -> "Sampler":
        assert self.resources.sampler
        return self.resources.sampler

    def evaluation_sums(self, rollout: "Rollout") -> dict[str, float]:
        """Return the sums from which the metrics are computed, for the rollout of one part of a held-out set."""
        return rollout.sums(self.rollout.eval.passing)

    def reward_of(self, sample: Sample) -> float:
        """Return an answer's reward after penalties."""
        penalty = self.rollout.truncation_penalty if self.rollout.truncated == "penalise" else 0.0
        return float(sample.values["reward"]) - penalty * float(sample.values["cut_off"])

    def is_masked(self, sample: Sample) -> bool:
        """Return whether an answer is left out of the loss."""
        return self.rollout.truncated == "mask" and bool(sample.values["cut_off"])

    @property
    def version(self) -> int:
        """The version of the weights at the start of the current step, which is the number of finished steps."""
        return self.sampler.context.step_counts()[0]

    def staleness(self, sample: Sample) -> NDArray[Any]:
        """Return how many steps old the weights are that sampled each token, [scored tokens]."""
        return self.version - sample.values["versions"] if "versions" in sample.values else np.zeros(sample.scored)

    def with_logprobs(self, samples: Sequence[Sample], name: str, weights: Any = "current") -> list[Sample]:
        """Run a forward pass, and attach each sample's [scored tokens] log-probs as the value `name`."""
        outputs = self.model.forward(singleton_groups(samples), weights=weights, temperature=self.rollout.temperature)
        return [
            sample.with_values(**{name: out.logprobs.numpy()}) for sample, out in zip(samples, outputs, strict=True)
        ]

    def logprob_gap(self, samples: Sequence[Sample]) -> float:
        """Return the mean |sampler - trainer| log-prob difference, or raise if it is over `rollout.max_gap`."""
        return self.measure_gaps(samples).get("logprob_gap", math.nan)

    def measure_gaps(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the `gap_metrics` of these samples. This takes a forward pass, unless they have `old_logprobs`."""
        if not samples:
            return {}
        if "old_logprobs" not in samples[0].values:
            samples = self.with_logprobs(samples, "old_logprobs")
        gaps = np.abs(
            np.concatenate([each.values["old_logprobs"] - each.values["sampler_logprobs"] for each in samples])
        )
        is_fresh = np.concatenate([self.staleness(sample) for sample in samples]) == 0
        return self.gap_metrics(samples, float(gaps[is_fresh].sum()), float(gaps[~is_fresh].sum()))

    def gap_metrics(self, samples: Sequence[Sample], fresh_sum: float, stale_sum: float) -> dict[str, float]:
        """Turn the sums of |sampler - trainer| into means, and check the mean of the fresh tokens.

        A token is fresh if the current weights have sampled it. Stale tokens differ by design, so they have no limit.
        """
        stale = sum(int(np.count_nonzero(self.staleness(each))) for each in samples if "versions" in each.values)
        fresh = sum(sample.scored for sample in samples) - stale
        metrics = {"stale_logprob_gap": stale_sum / stale} if stale else {}
        if fresh:
            tolerance = max(1, MIN_GAP_TOKENS / fresh) if stale else 1
            metrics["logprob_gap"] = self.check_logprob_gap(fresh_sum / fresh, tolerance)
        return metrics

    def check_logprob_gap(self, gap: float, tolerance: float = 1) -> float:
        """Return `gap`, or raise if it is over `rollout.max_gap` times `tolerance`."""
        limit = self.resources.max_logprob_gap
        if not gap <= limit * tolerance:
            raise RolloutError(
                f"logprob_gap is {gap:.2g}, over rollout.max_gap={limit:g}: the generator and the "
                "trainer disagree on the same weights, so the answers do not come from the policy that would learn "
                "from them. If `megalign verify` passes with precision=fp32, the cause is rounding: raise the limit"
            )
        return gap


def singleton_groups(samples: Sequence[Sample]) -> list[Group]:
    """Put each sample in a group of its own. The packer still computes a common prompt only once."""
    return [[sample] for sample in samples]
