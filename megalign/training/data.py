"""Load and tokenise the data that a run's settings name."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from megalign.config.run import RunConfig
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import Dataset, load_datasets, read_dataset, read_evaluation_sets
from megalign.data.groups import RowEncoder
from megalign.errors import UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.rollout.episodes.workers import check_user_code
from megalign.tools.chat import ChatTools
from megalign.tools.toolbox import Toolbox


@dataclass(frozen=True)
class RunData:
    training: dict[str, Dataset]
    """The training set of each phase, by the phase's name. A run without phases has one, named `train`."""
    evals: dict[str, Dataset]
    """The held-out sets, by the prefix of their metrics."""

    @property
    def train(self) -> Dataset:
        return next(iter(self.training.values()))

    @property
    def has_images(self) -> bool:
        return any(data.has_images for data in self.named().values())

    def named(self) -> dict[str, Dataset]:
        """Return all the sets, under the names that messages use for them."""
        return self.training | self.evals


def chat_encoder(run: RunConfig, checkpoint: HfCheckpoint) -> ChatEncoder:
    tokenizer = checkpoint.tokenizer()
    if not tokenizer.is_fast:
        raise UserError(f"the tokenizer of {run.model} cannot report its tokens' offsets: it needs a tokenizer.json")
    # A reward model generates no turns, and is served by code that knows only its tokenizer.
    stop_tokens = None if checkpoint.reward_head else _stop_tokens(checkpoint)
    return ChatEncoder.for_data(
        tokenizer, run.data, stop_tokens, checkpoint.image_processor if checkpoint.vision else None
    )


def _stop_tokens(checkpoint: HfCheckpoint) -> list[int]:
    """Return the model's stop tokens. A model without any can still be trained, and its rows get a warning."""
    try:
        return checkpoint.stop_tokens()
    except UserError:
        return []


def call_context(run: RunConfig, checkpoint: HfCheckpoint) -> int:
    """Return the maximum number of tokens in one model call of an episode, prompt included."""
    context = checkpoint.architecture.max_length or checkpoint.config.max_position_embeddings
    if (run.rollout.max_context or context) > context:
        raise UserError(
            f"rollout.max_context={run.rollout.max_context} is over the model's context of {context} tokens"
        )
    return run.rollout.max_context or context


def load_data(run: RunConfig, checkpoint: HfCheckpoint) -> RunData:
    config, encoder = checkpoint.config, chat_encoder(run, checkpoint)
    context = call_context(run, checkpoint) if run.rollout.max_context else config.max_position_embeddings
    if run.rollout.user_code:
        check_user_code(run.rollout)
        max_length = run.data.max_length or call_context(run, checkpoint)
    else:
        max_length = _max_prompt_length(run, context) if run.online else run.data.max_length or context
        _check_longrope(run, checkpoint, max_length)
    requirements, tools = run.requirements, _tool_schemas(run, encoder)
    row_encoder = RowEncoder(
        run.data,
        encoder,
        requirements.rows,
        max_length,
        config.vocab_size,
        requirements.margins,
        requirements.trace,
        tools,
        reward_model=requirements.reward_head is not None,
        needs_prompts=not run.rollout.user_code,
    )
    if requirements.rows == "anything":
        return RunData({"train": read_dataset(row_encoder, str(run.data.eval))}, {})
    if not run.trains:
        return RunData({}, _evaluation_sets(run, row_encoder))
    paths = {phase.name: phase.data for phase in run.requirements.phases} or {"train": None}
    first, *others = dict.fromkeys(paths.values())
    train, evals = load_datasets(row_encoder, run.seed, first)
    by_path = {first: train} | {path: read_dataset(row_encoder, str(path), "train") for path in others}
    return RunData({name: by_path[path] for name, path in paths.items()}, evals)


def _evaluation_sets(run: RunConfig, row_encoder: RowEncoder) -> dict[str, Dataset]:
    """Return the held-out sets alone. The training data is read only if they are a fraction of it."""
    if isinstance(run.data.eval, float):
        return load_datasets(row_encoder, run.seed)[1]
    return read_evaluation_sets(row_encoder)


def _check_longrope(run: RunConfig, checkpoint: HfCheckpoint, max_length: int) -> None:
    """Refuse a `longrope` model unless every sequence stays within its original context."""
    limit, new_tokens = checkpoint.architecture.max_length, run.rollout.max_new_tokens if run.online else 0
    if limit and max_length + new_tokens > limit:
        room = f", which leaves room for rollout.max_new_tokens={new_tokens}" if new_tokens else ""
        raise UserError(
            f"model {checkpoint.name} uses longrope, whose frequencies change beyond {limit} tokens, and that is not "
            f"implemented: set data.max_length to at most {limit - new_tokens}{room}"
        )


def _tool_schemas(run: RunConfig, encoder: ChatEncoder) -> list[Any] | None:
    if not run.rollout.tools:
        return None
    with closing(Toolbox(run.rollout)) as toolbox:
        ChatTools(encoder).check()
        return toolbox.schemas()


def _max_prompt_length(run: RunConfig, context: int) -> int:
    """Return the maximum length of a prompt, which has to leave room for the longest answer in the context."""
    sets = ["", *run.rollout.eval.sets] if run.data.eval else []
    new_tokens = max(sampling.max_new_tokens for sampling in [run.rollout, *map(run.rollout.eval_sampling, sets)])
    if (run.data.max_length or 2) + new_tokens > context:
        prompt = f"data.max_length={run.data.max_length}" if run.data.max_length else "a prompt"
        raise UserError(
            f"{prompt} and rollout.max_new_tokens={new_tokens} do not fit the model's context of {context} tokens"
        )
    return run.data.max_length or context - new_tokens
