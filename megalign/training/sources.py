"""From a run's settings to its tokenised rows."""

from dataclasses import dataclass

from megalign.bridge.checkpoint import Checkpoint
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import Dataset, Loader
from megalign.data.prompts import PromptLoader
from megalign.errors import UserError
from megalign.training.settings import Run


@dataclass(frozen=True)
class Sources:
    rounds: dict[int, Dataset]
    """The training sets, by round. A method without rounds has one, numbered 0."""
    evals: dict[str, Dataset]
    """By the prefix of their metrics."""

    @property
    def train(self) -> Dataset:
        return next(iter(self.rounds.values()))

    def named(self) -> dict[str, Dataset]:
        """As the user is told of them."""
        return {f"round {number}" if number else "train": data for number, data in self.rounds.items()} | self.evals


def encoder_of(run: Run, checkpoint: Checkpoint) -> ChatEncoder:
    tokenizer = checkpoint.tokenizer()
    if not tokenizer.chat_template:
        raise UserError(f"model {run.model} has no chat template; put one in its folder as chat_template.jinja")
    if not tokenizer.is_fast:
        raise UserError(f"the tokenizer of {run.model} cannot say where its tokens lie: it needs a tokenizer.json")
    return ChatEncoder(tokenizer, run.data.template_kwargs)


def load_data(run: Run, checkpoint: Checkpoint) -> Sources:
    config, encoder = checkpoint.config, encoder_of(run, checkpoint)
    context = config.max_position_embeddings
    max_length = _longest_prompt(run, context) if run.online else run.data.max_length or context
    loader = (PromptLoader if run.online else Loader)(run.data, encoder, run.kind.pairs, max_length, config.vocab_size)
    paths = run.kind.rounds(run.recipe) or {0: None}
    first, *others = dict.fromkeys(paths.values())
    train, evals = loader.load(run.seed, first)
    read = {first: train} | {path: loader.read(str(path)) for path in others}
    return Sources({number: read[path] for number, path in paths.items()}, evals)


def _longest_prompt(run: Run, context: int) -> int:
    sets = ["", *run.rollout.eval.sets] * bool(run.data.eval)
    new = max(sampling.max_new_tokens for sampling in [run.rollout, *map(run.rollout.for_set, sets)])
    if (run.data.max_length or 2) + new > context:
        prompt = f"data.max_length={run.data.max_length}" if run.data.max_length else "a prompt"
        raise UserError(f"{prompt} and rollout.max_new_tokens={new} do not fit the model's context of {context} tokens")
    return run.data.max_length or context - new
