"""All the settings of a run."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
)

from megalign.bridge.quantize_settings import Quantize
from megalign.bridge.settings import Kernels, Lora, Parallel, Vision
from megalign.config.cluster import Slurm, Workers
from megalign.config.monitoring import Log, WatchSettings
from megalign.data.settings import Data
from megalign.engine.settings import INFERENCE_TOKENS, Moe, Precision, ScheduledOptim, Tokens
from megalign.recipes import find_recipe
from megalign.recipes.online import OnlineRecipe
from megalign.recipes.recipe import Recipe
from megalign.recipes.requirements import Requirements
from megalign.rewards.settings import RewardSource
from megalign.rollout.settings import RolloutSettings
from megalign.settings import Duration, Settings, one_or_many


class Train(Settings):
    steps: PositiveInt | None = None
    """The number of training steps. It overrides `train.epochs`."""
    epochs: PositiveFloat = 1.0
    """The number of passes over the data, which may be a fraction; at most 1,000,000."""
    batch_size: PositiveInt = 32
    """The global batch size: the rows in one step, over all ranks. Any number works with any layout. An epoch's last
    batch may be short."""
    microbatch_tokens: Tokens = "auto"
    """The tokens in one microbatch. This sets the memory for activations, never the result. A longer row gets a
    microbatch of its own. See docs/parallelism.md#microbatch-size."""
    max_microbatch_tokens: Tokens = "auto"
    """A microbatch may grow to this many tokens, so that a long shared prefix is computed once. `auto` is what fits in
    memory, or `train.microbatch_tokens` if you have set that to a number."""
    share_prefixes: bool = True
    """Compute a prefix that several samples share, such as a prompt, only once."""
    recompute: bool = False
    """Use activation checkpointing: keep only each layer's input, and recompute the rest in the backward pass."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations. With `data.eval`, there is always one before the first step and one
    after the last."""
    skip_non_finite: NonNegativeInt = 0
    """How many steps of the whole run may be skipped for a loss or gradient that is not finite. One more such step ends
    the run."""
    time_limit: Duration | None = None
    """Save and stop before this much time has passed: seconds, `90m`, `3.5h`, or `[[D-]HH:]MM:SS`. See
    docs/checkpoints.md#stopping."""


class Checkpoints(Settings):
    every: PositiveInt | None = None
    """The number of steps between checkpoints. By default a run saves every 30 minutes. It also saves after the last
    step."""
    keep: NonNegativeInt = 2
    """The number of newest checkpoints to keep. With 0, one is kept until the run has finished, and the last step is
    not saved."""
    best: str | None = Field(default=None, min_length=1)
    """An evaluation metric, such as `eval/loss`, whose best step is kept too."""
    start_from: str | None = Field(default=None, min_length=1)
    """Another run or a checkpoint to fork: this run starts with its weights, optimizer state and step."""


class RunConfig(Settings):
    method: str
    """The training method: `sft`, `dpo`, `kto`, `reward`, `tool_reward`, `distill`, `reinforce`, `grpo`, `ppo`,
    `iterative_dpo`, or `file.py:Name` for your own. See docs/methods.md."""
    model: str = Field(min_length=1)
    """The model to train, as a hub name or a folder. See docs/models.md."""
    output: str | None = Field(None, min_length=1)
    """The run folder, which `train` needs."""
    reference: str | None = Field(None, min_length=1)
    """The frozen reference model of DPO, KTO or a KL term: by default, the starting weights. It must have the model's
    architecture and sizes."""
    seed: NonNegativeInt = 0
    """The seed of the row order, a held-out fraction, sampling, dropout, and the initial weights of LoRA and of a
    reward head. Nothing else is random."""
    precision: Precision = "auto"
    """`fp32`, `bf16` or `fp8`; `auto` is bf16 on CUDA and fp32 on CPU. bf16 keeps fp32 master weights and gradient
    sums. For `fp8`, see docs/parallelism.md#kernels."""
    trust_remote_code: bool = False
    """Let the checkpoint's tokenizer run its own code."""
    data: Data
    """See docs/data.md."""
    train: Train = Train()
    optim: ScheduledOptim = ScheduledOptim()
    """AdamW, and its schedule."""
    parallel: Parallel = Parallel()
    """See docs/parallelism.md."""
    checkpoint: Checkpoints = Checkpoints()
    """See docs/checkpoints.md."""
    lora: Lora = Lora()
    """See docs/lora.md."""
    vision: Vision = Vision()
    """See docs/images.md."""
    moe: Moe = Moe()
    kernels: Kernels = Kernels()
    """See docs/parallelism.md#kernels."""
    quantize: Quantize = Quantize()
    """See docs/quantization.md."""
    log: Log = Log()
    """See docs/monitoring.md."""
    watch: WatchSettings = WatchSettings()
    slurm: Slurm = Slurm()
    """See docs/clusters.md."""
    workers: Workers = Workers()
    """See docs/clusters.md."""
    rollout: RolloutSettings = RolloutSettings()
    """How a method that generates answers samples them. See docs/online.md#sampling."""
    rewards: Annotated[tuple[RewardSource, ...], one_or_many(str, dict)] = ()
    """One reward source, or a list of sources whose weighted scores are added. See docs/rewards.md."""
    recipe: SerializeAsAny[Settings] = Settings()
    """The method's own section. Users write it under the method's name."""

    trains: ClassVar[bool] = True

    def for_inference(self) -> Self:
        """Return these settings for a model that only runs forward, whose microbatch size ignores training's memory."""
        if self.train.microbatch_tokens != "auto":
            return self
        return self.model_copy(update={"train": self.train.model_copy(update={"microbatch_tokens": INFERENCE_TOKENS})})

    @property
    def recipe_class(self) -> type[Recipe]:
        return find_recipe(self.method).variant(self.recipe)

    @property
    def requirements(self) -> Requirements:
        return self.recipe_class.requirements(self.recipe)

    @property
    def online(self) -> bool:
        return issubclass(self.recipe_class, OnlineRecipe)

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the method's section as plain values, because a rank cannot import a user's class by its name."""
        state = super().__getstate__()
        return state | {"__dict__": state["__dict__"] | {"recipe": self.recipe.model_dump()}}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        vars(self)["recipe"] = find_recipe(self.method).section.model_validate(self.recipe)


class EvalRunConfig(RunConfig):
    """The settings of `megalign eval`, which needs no phases, no training data and no model that is only trained."""

    trains: ClassVar[bool] = False

    @property
    def requirements(self) -> Requirements:
        needed = super().requirements
        frozen = {role: model for role, model in needed.models.items() if not (model.optim or model.connect)}
        return replace(needed, reference=needed.reference and not self.online, models=frozen, phases=())
