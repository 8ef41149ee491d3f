"""The stages of a round before its training. Each leaves a file in LMFlow's format, and is done once that is there."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megalign.data.files import SURROGATE, Place
from megalign.data.prompts import Prompt, prompts_of
from megalign.data.sample import Group, Sample
from megalign.errors import UserError, first_line
from megalign.platform import ranks
from megalign.platform.disk import write_whole
from megalign.rollout.rewards import LARGEST
from megalign.rollout.sampler import ROUND, Sampler

ANSWERS = "target_model_inference_result/result.json"
TOKENS = "target_model_inference_result/tokens.json"
SCORES = "reward_model_inference_result/result.json"
GAP_ANSWERS = 64


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Scored(_Fields):
    score: float = Field(gt=-LARGEST, lt=LARGEST)
    text: str


class _Sampled(_Fields):
    text: str
    tokens: list[int] = Field(min_length=1)
    finish: Literal["stop", "length"]


class _Instance[T](_Fields):
    input: str
    output: list[T]


class _File[T](_Fields):
    instances: list[_Instance[T]]


def read_instances(path: Path, kind: Any) -> list[tuple[str, list[Any]]]:
    """Each input with its outputs, which are of `kind`."""
    try:
        stored = json.loads(path.read_bytes().rstrip(b"\x1a"), strict=False)
        if SURROGATE.search(json.dumps(stored, ensure_ascii=False)):
            raise UserError(f"{path} holds half of a surrogate pair, such as \\ud83d on its own")
        return [(instance.input, instance.output) for instance in _File[kind].model_validate(stored).instances]
    except FileNotFoundError:
        raise UserError(f"{path} does not exist, and the stage that would write it is turned off") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def _write(path: Path, kind: str, instances: list[tuple[Prompt, list[Any]]]) -> None:
    stored = {"type": kind, "instances": [{"input": prompt.text, "output": output} for prompt, output in instances]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(
            path, json.dumps(stored, ensure_ascii=False, indent=None if path.name == "tokens.json" else 1).encode()
        )
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


class Stages:
    """Rank 0 reads and writes the files, and all ranks do the work."""

    def __init__(self, sampler: Sampler, number: int, rows: Sequence[Group], folder: Path) -> None:
        self.sampler, self.number, self.prompts, self.folder = sampler, number, prompts_of(rows), folder

    def generate(self, check_gap: Callable[[list[Sample]], float]) -> None:
        if self._has(ANSWERS) or self._has(SCORES):
            return
        groups = self.sampler.generate(self.prompts, self.sampler.settings, (ROUND, self.number))
        answers = [answer for group in groups for answer in group]
        gap = check_gap([answer.sample() for answer in answers[:GAP_ANSWERS]])
        sampled = [
            [{"text": each.text, "tokens": each.completion.tokens, "finish": each.completion.finish} for each in group]
            for group in groups
        ]
        self._write(TOKENS, "text_to_tokenlist", self.prompts, sampled)
        self._write(ANSWERS, "text_to_textlist", self.prompts, [[each.text for each in group] for group in groups])
        self.sampler.say(f"round {self.number}: generated {len(answers):,} answers, at a logprob_gap of {gap:.1e}")

    def score(self) -> None:
        if self._has(SCORES):
            return
        answers = self._read(ANSWERS, str)
        results = self.sampler.score(list(answers), list(answers.values()))
        scored = [
            [{"score": score.total, "text": text} for score, text in zip(scores, texts, strict=True)] if scores else []
            for scores, texts in zip(results, answers.values(), strict=True)
        ]
        self._write(SCORES, "text_to_scored_textlist", list(answers), scored)
        self.sampler.say(f"round {self.number}: scored {sum(map(len, scored)):,} answers")

    def scored_answers(self) -> dict[object, Group]:
        """By prompt. An answer has the ids that were sampled; only one from elsewhere is tokenised."""
        stored = self._read(TOKENS, _Sampled) if self._has(TOKENS) else {}
        sampled = {(prompt, each.text): each for prompt, output in stored.items() for each in output}

        def sample(prompt: Prompt, answer: _Scored) -> Sample:
            values = {"reward": answer.score, "characters": len(answer.text)}
            if own := sampled.get((prompt, answer.text)):
                return prompt.answered(own.tokens, **values, cut_off=own.finish == "length")
            try:
                turn = {"role": "assistant", "content": answer.text}
                return self.sampler.encoder.encode(prompt.chat, [turn], prompt.tools).with_values(**values, cut_off=0)
            except ValueError as error:
                raise prompt.place.error(f"{error}, with an answer of {self.folder / SCORES}") from error

        return {
            prompt: [sample(prompt, each) for each in output] for prompt, output in self._read(SCORES, _Scored).items()
        }

    def _has(self, name: str) -> bool:
        return ranks.on_leader((self.folder / name).exists)

    def _write(self, name: str, kind: str, prompts: list[Prompt], outputs: list[list[Any]]) -> None:
        ranks.on_leader(partial(_write, self.folder / name, kind, list(zip(prompts, outputs, strict=True))))

    def _read(self, name: str, kind: Any) -> dict[Prompt, list[Any]]:
        """An input is a prompt's last user turn, or as LMFlow writes it, the whole prompt in the chat template."""
        path, waiting, found = self.folder / name, defaultdict[str, deque[Prompt]](deque), {}
        for prompt in self.prompts:
            for text in {prompt.text, self.sampler.encoder.tokenizer.decode(prompt.tokens)}:
                waiting[text].append(prompt)
        instances = ranks.on_leader(partial(read_instances, path, kind))
        strays = []
        for number, (text, output) in enumerate(instances, 1):
            if waiting[text]:
                found[waiting[text].popleft()] = output
            else:
                strays.append(Place(str(path), number, "instance"))
        if not found:
            raise UserError(f"{path} has none of the prompts of round {self.number}")
        if strays:
            self.sampler.say(
                f"warning: {len(strays)} inputs are left out as no prompt of this round, such as {strays[0]}"
            )
        return {prompt: output for prompt, output in found.items() if output}
