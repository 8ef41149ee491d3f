"""The `rewards` section of a run's settings."""

import re
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from megalign.platform.user_code import user_file
from megalign.platform.user_code.process import MAX_CONCURRENT_CALLS
from megalign.rpc.settings import DEFAULT_RETRIES, Retries, Url, checked_url, is_url
from megalign.settings import one_or_many
from megalign.tools.settings import MAX_CALL_SECONDS, TraceGenerationSettings

KINDS_OF_KEYS = {
    **dict.fromkeys(["label", "reads", *TraceGenerationSettings.model_fields], ("classifier",)),
    **dict.fromkeys(["url", "model", "rubric", "max_score", "api_key_env", "send_images"], ("judge",)),
    **dict.fromkeys(["kwargs", "concurrency"], ("function", "judge")),
    "column": ("math", "function", "judge"),
    "retries": ("worker", "judge"),
    "pattern": ("format",),
    "lenient": ("reasoning-gym",),
}
"""The keys that only some kinds of reward take."""


class RewardSource(TraceGenerationSettings):
    """The settings of one reward. A bare string is short for `{source: STRING}`."""

    source: str = Field(min_length=1)
    """Where the reward comes from: `math`, `format`, `judge`, `reasoning-gym`, `file.py:function`, a classifier's hub
    name or folder, or a worker's URL."""
    name: str | None = Field(None, min_length=1)
    """The reward's name in metrics and messages: by default, the last part of `source`, or `worker` for a URL."""
    weight: float = 1.0
    """The factor by which this reward's score is multiplied in the total."""
    data_source: Annotated[tuple[str, ...], one_or_many(str)] = ()
    """The values of a row's `data_source` that this reward scores, in which `*` matches any text. By default, it scores
    every row. See docs/rewards.md#routing-by-data_source."""
    label: str | None = None
    """The label whose probability is the score, for a classifier with several labels."""
    reads: Literal["completion", "both"] | None = None
    """What a classifier reads: `both` the prompt and the completion (the default for a one-score model), or only the
    `completion` (the default otherwise)."""
    strip_reasoning: bool = False
    """Whether the reward gets only the final answer as its completion, without the model's reasoning. `math` and
    `reasoning-gym` always do. See docs/rewards.md#reasoning."""
    column: str | None = None
    """The field of a row that holds the correct answer, with dots for a nested one. A verl function's default is
    `reward_model.ground_truth`, and `math` tries `answer` before that. A judge sees the field only if it is named."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for a function (verl's `reward_kwargs`), or more fields for a judge's requests."""
    pattern: str | None = None
    """The regular expression that `format` matches with the whole completion. By default, `format` asks for reasoning
    and a final answer."""
    lenient: bool = False
    """Whether `reasoning-gym` also accepts a right answer at the end of any sentence, with no partial credit."""
    url: Url | None = None
    """The base URL of a judge's OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """The name under which the judge's server offers its model."""
    rubric: str | None = None
    """What a judge is told to look for: by default, how correct and how helpful the answer is."""
    max_score: PositiveFloat = 10.0
    """The top of the scale that a judge is asked for. The reward is the judge's score divided by this."""
    send_images: bool = False
    """Whether a judge is sent a prompt's images, as data URLs. If not, it reads only where they were."""
    api_key_env: str | None = None
    """The name of the environment variable that holds a judge's API key. By default, no key is sent."""
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENT_CALLS)] = 64
    """The most calls of an `async` function or a judge that each rank has under way at once; at most 1,024."""
    timeout: Annotated[float, Field(gt=0, le=MAX_CALL_SECONDS)] = 120.0
    """The timeout for scoring one prompt's answers, or for one call of a judge or an `async` function, in seconds;
    at most 1,200."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """The number of processes on each rank for a function, `math`, `format` or `reasoning-gym`. For a worker's URL,
    a value above 1 sets each rank's number of concurrent requests, which is otherwise 16."""
    retries: Retries = DEFAULT_RETRIES
    """How many times a failed call to a worker or a judge is retried, with the same backoff as `rollout.retries`."""
    on_error: Literal["stop", "skip"] = "stop"
    """What to do when the reward fails: `stop` the run, or `skip` the prompt. See docs/rewards.md#failures."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("source")
    @classmethod
    def _check_url(cls, source: str) -> str:
        return checked_url(source) if is_url(source) else source

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _check_source_keys(self) -> Self:
        if self.kind == "classifier" and self.source.endswith(".py"):
            raise ValueError(f"name the function too, as in {self.source}:compute_score")
        for key, kinds in KINDS_OF_KEYS.items():
            if getattr(self, key) != type(self).model_fields[key].default and self.kind not in kinds:
                raise ValueError(f"{key} is for a {' or '.join(kinds)} reward, and {self.source} is a {self.kind}")
        # A field's own validator would make the message quote the value, which may be the key itself.
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("api_key_env takes a variable's name in capitals, such as OPENAI_API_KEY, and not the key")
        if self.kind == "judge" and not (self.url and self.model):
            raise ValueError("a judge needs rewards.url, such as http://127.0.0.1:8000/v1, and rewards.model")
        return self

    @property
    def kind(self) -> str:
        """The type of the source: `worker`, `function`, `classifier`, or the name of a built-in reward."""
        if is_url(self.source):
            return "worker"
        if self.source == "math":
            return "math"
        # A classifier's folder may have one of these names.
        if self.source in ("format", "judge", "reasoning-gym") and (
            self.url or not Path(self.source, "config.json").is_file()
        ):
            return self.source
        return "function" if user_file.is_file_spec(self.source) else "classifier"

    @property
    def title(self) -> str:
        """The reward's name in metrics and messages."""
        if self.kind == "worker":
            return self.name or "worker"
        return self.name or (self.source.rpartition(":")[2] if self.kind == "function" else PurePath(self.source).name)
