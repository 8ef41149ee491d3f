"""The stages of a round before its training. Each writes a file, and is skipped once that file exists."""

import json
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from megalign.data.images.parts import image_parts, without_image_data
from megalign.data.location import RowLocation
from megalign.data.prompts import Prompt, group_prompts
from megalign.data.sample import Group, Sample
from megalign.errors import RolloutError, UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.platform import ranks
from megalign.platform.disk import checksum, unused_path, write_atomically
from megalign.recipes.iterative_dpo.lmflow import Digests, SampledOutput, ScoredOutput, dump_instances, read_instances
from megalign.rollout.sampler import ROUND, Sampler
from megalign.tools.responses import Response

ANSWERS = "target_model_inference_result/result.json"
TOKENS = "target_model_inference_result/tokens.json"
SCORES = "reward_model_inference_result/result.json"
ORIGIN = "origin.json"
"""The file beside each result that megalign wrote. It has the result's checksum, and a digest of its inputs."""
GAP_ANSWERS = 64
"""The number of a round's answers on which `logprob_gap` is checked."""
OPTIONAL_REWARD_KEYS = {"tools", "tool_rounds", "trace_tokens", "strip_reasoning", "data_source", "kwargs"}
OPTIONAL_REWARD_KEYS |= {"pattern", "lenient", "model", "rubric", "max_score", "send_images"}
"""The reward keys that change the scores, and that are stored with them only if they are set."""


def _stored_origin(result: Path) -> str | None:
    """Return the digest of a result's inputs, or None if another program has written or changed the file."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        origin = json.loads(result.with_name(ORIGIN).read_bytes())
        return origin["made_from"] if origin["checksum"] == checksum(result) else None
    return None


class Stages:
    """One round's generation and scoring. Rank 0 reads and writes the files, and all the ranks do the work."""

    def __init__(
        self, sampler: Sampler, number: int, rows: Sequence[Group], folder: Path, earlier_model: Path | None
    ) -> None:
        self.sampler, self.number, self.prompts, self.folder = sampler, number, group_prompts(rows), folder
        self.earlier_model = earlier_model

    def generate(self, check_gap: Callable[[list[Sample]], float]) -> None:
        """Sample the round's answers, unless they exist already or another program has supplied the scores."""
        origin = self._digest(list) + ranks.on_rank_0(self._earlier_weights)
        scores = self.folder / SCORES
        if ranks.on_rank_0(lambda: scores.exists() and not _stored_origin(scores)) or self._is_done(ANSWERS, origin):
            return
        groups = self.sampler.generate(self.prompts, self.sampler.settings, (ROUND, self.number))
        answers = [answer for group in groups for answer in group]
        gap = check_gap([answer.sample() for answer in answers[:GAP_ANSWERS]])
        sampled = [
            [{"text": each.text, "tokens": each.trajectory.tokens, "finish": each.trajectory.finish} for each in group]
            for group in groups
        ]
        self._write(TOKENS, "text_to_tokenlist", self.prompts, sampled, None)
        self._write(
            ANSWERS, "text_to_textlist", self.prompts, [[each.text for each in group] for group in groups], origin
        )
        self.sampler.context.print(
            f"round {self.number}: generated {len(answers):,} answers, at a logprob_gap of {gap:.1e}"
        )

    def score(self) -> None:
        """Score the round's answers, unless their scores exist already."""
        rewards = [
            reward.model_dump(include={"source", "weight", "label", "reads", "column"})
            | reward.model_dump(include=OPTIONAL_REWARD_KEYS, exclude_defaults=True)
            # A worker may come back at another address.
            | ({"source": reward.title} if reward.kind == "worker" else {})
            for reward, _ in self.sampler.rewards.sources
        ]
        origin = self._digest(lambda: [rewards, (self.folder / ANSWERS).is_file() and checksum(self.folder / ANSWERS)])
        if self._is_done(SCORES, origin):
            return
        answers = self._read(ANSWERS, str)
        sampled = self._sampled_answers()

        def parse(prompt: Prompt, text: str) -> Response:
            """Parse an answer, if possible from its sampled ids, whose special tokens mark the reasoning."""
            if generated := sampled.get((prompt, text)):
                tokens = generated.tokens[: -1 if generated.finish == "stop" else None]
                return self.sampler.parser.parse_tokens(prompt.tokens.tolist(), tokens)
            return self.sampler.parser.parse(prompt.tokens.tolist(), text)

        responses = [[parse(prompt, text) for text in texts] for prompt, texts in answers.items()]
        results = self.sampler.score(list(answers), responses)
        if answers and not any(results):
            raise RolloutError(f"round {self.number} has nothing to train on, because every prompt was skipped")
        scored = [
            [{"score": score.total, "text": text} for score, text in zip(scores, texts, strict=True)] if scores else []
            for scores, texts in zip(results, answers.values(), strict=True)
        ]
        self._write(SCORES, "text_to_scored_textlist", list(answers), scored, origin)
        self.sampler.context.print(f"round {self.number}: scored {sum(map(len, scored)):,} answers")

    def scored_answers(self) -> dict[object, Group]:
        """Return the answers by prompt. They keep their sampled ids, and only those from elsewhere are tokenised."""
        sampled = self._sampled_answers()

        def sample(prompt: Prompt, answer: ScoredOutput) -> Sample:
            values = {"reward": answer.score, "characters": len(answer.text)}
            if generated := sampled.get((prompt, answer.text)):
                return prompt.with_answer(generated.tokens, **values, cut_off=generated.finish == "length")
            try:
                turn = {"role": "assistant", "content": answer.text}
                encoder = self.sampler.encoder.for_row(prompt.row)
                return encoder.encode(prompt.chat, [turn], prompt.tools).with_values(**values, cut_off=0)
            except ValueError as error:
                raise prompt.location.error(f"{error}, with an answer of {self.folder / SCORES}") from error

        return {
            prompt: [sample(prompt, each) for each in output]
            for prompt, output in self._read(SCORES, ScoredOutput).items()
        }

    def _sampled_answers(self) -> dict[tuple[Prompt, str], SampledOutput]:
        """Return the answers that this round has sampled itself, by their prompt and their text."""
        stored = self._read(TOKENS, SampledOutput) if self._exists(TOKENS) else {}
        return {(prompt, each.text): each for prompt, output in stored.items() for each in output}

    def _exists(self, name: str) -> bool:
        return ranks.on_rank_0((self.folder / name).exists)

    def _templated_prompt(self, prompt: Prompt) -> str:
        return str(self.sampler.encoder.tokenizer.decode(prompt.tokens, clean_up_tokenization_spaces=False))

    def _earlier_weights(self) -> str:
        """Return the fingerprint of the previous round's model.

        If that model is missing, return "", which matches any weights: it may have been deleted to save space.
        """
        model = self.earlier_model
        return HfCheckpoint.open(model).with_weights().fingerprint() if model and model.is_dir() else ""

    def _digest(self, other_inputs: Callable[[], object]) -> str:
        """Return a digest of the prompts, and of the stage's other inputs that `other_inputs` returns."""
        prompts = b"".join(prompt.digest() for prompt in self.prompts)
        return ranks.on_rank_0(lambda: sha256(prompts + json.dumps(other_inputs()).encode()).hexdigest())

    def _is_done(self, name: str, origin: str) -> bool:
        """Return whether a result exists. One that megalign made from other inputs is first moved aside."""

        def check(result: Path) -> bool:
            # `origin` lacks its last part, the fingerprint of the weights, if the previous round's model is missing.
            if not (_stored_origin(result) or origin).startswith(origin):
                aside = result.parent.rename(unused_path(result.parent.with_name(f"{result.parent.name}_earlier")))
                self.sampler.context.print(
                    f"{result} came from other prompts, weights or rewards; it is now in {aside.name}"
                )
            return result.exists()

        return ranks.on_rank_0(partial(check, self.folder / name))

    def _write(
        self, name: str, file_type: str, prompts: list[Prompt], outputs: list[list[Any]], origin: str | None
    ) -> None:
        def instance(prompt: Prompt, output: list[Any]) -> dict[str, Any]:
            images = image_parts(without_image_data(prompt.chat))
            return {"input": self._templated_prompt(prompt), **({"images": images} if images else {}), "output": output}

        def write(path: Path) -> None:
            content = dump_instances(file_type, [instance(*each) for each in zip(prompts, outputs, strict=True)])
            path.parent.mkdir(parents=True, exist_ok=True)
            if origin:
                stamp = {"checksum": zlib.crc32(content), "made_from": origin}
                write_atomically(path.with_name(ORIGIN), json.dumps(stamp).encode())
            write_atomically(path, content)

        ranks.on_rank_0(partial(write, self.folder / name))

    def _read(self, name: str, output_type: Any) -> dict[Prompt, list[Any]]:
        """Return a file's outputs by prompt. An input is a whole templated prompt, or only its last user turn.

        An instance that lists no images is matched by its input alone, unless that leaves a choice of pictures.
        """
        path = self.folder / name
        waiting = defaultdict[tuple[str, Digests], deque[Prompt]](deque)
        pictures = defaultdict[str, set[Digests]](set)
        outputs_by_prompt = {}
        for prompt in self.prompts:
            digests = tuple(span.image.digest.hex() for span in prompt.images)
            for text in {prompt.text, self._templated_prompt(prompt)}:
                waiting[text, digests].append(prompt)
                pictures[text].add(digests)
        instances = ranks.on_rank_0(partial(read_instances, path, output_type))
        unmatched = []
        for number, (text, listed, output) in enumerate(instances, 1):
            location, candidates = RowLocation(str(path), number, "instance"), pictures[text]
            digests = listed or ()
            if listed is None and candidates and digests not in candidates:
                if len(candidates) > 1:
                    raise location.error("prompts with different images have this input, so it needs the key 'images'")
                (digests,) = candidates
            if prompts := waiting[text, digests]:
                outputs_by_prompt[prompts.popleft()] = output
            else:
                unmatched.append(location)
        if not outputs_by_prompt:
            raise UserError(f"{path} has none of the prompts of round {self.number}")
        if unmatched:
            self.sampler.context.print(
                f"warning: {len(unmatched)} inputs are left out because they match no prompt of this round, "
                f"such as {unmatched[0]}"
            )
        return {prompt: output for prompt, output in outputs_by_prompt.items() if output}
