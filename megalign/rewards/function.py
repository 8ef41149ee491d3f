"""Score answers with a Python function: the user's own, or a built-in one such as `math`."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from megalign.data.images.parts import image_parts
from megalign.data.prompts import Prompt
from megalign.errors import RewardError
from megalign.platform.user_code.pool import FunctionPool, Reply
from megalign.rewards.columns import gold_answer, ground_truth, is_conversational
from megalign.rewards.pending import PendingScores, gather
from megalign.rewards.settings import RewardSource
from megalign.rewards.signature import PART_PARAMETERS, TRL_PARAMETERS, Signature
from megalign.tools.responses import Response

Call = tuple[list[Any], dict[str, Any]]
"""The positional arguments and the keywords of one call."""


class FunctionReward:
    """A reward function that runs in child processes, so that a call which times out can be killed."""

    ignored_images = None

    def __init__(self, reward: RewardSource) -> None:
        self.reward = reward
        options = reward.model_dump(mode="json", include={"kwargs", "pattern", "lenient"}, exclude_defaults=True)
        self.keywords = options.pop("kwargs", {}) | options
        module, argument = "megalign.rewards.function_process", json.dumps([reward.source, list(self.keywords)])
        self.workers = FunctionPool(module, argument, reward.workers, reward.timeout, "rewards.timeout")

    @cached_property
    def signature(self) -> Signature:
        signature = Signature(**_raise_on_error(self.workers.start()))
        if signature.is_async:
            self.workers.overlap_calls(self.reward.concurrency)
        return signature

    def start(self) -> None:
        if not self.signature.form.startswith("verl") and self.reward.column and self.reward.kind == "function":
            raise RewardError("has no parameter solution_str, so it gets no ground_truth from rewards.column")

    @property
    def required_columns(self) -> list[str]:
        """The columns that a function in TRL's form has a parameter for, with no default."""
        required = self.signature.required if self.signature.form == "trl" else []
        return [name for name in required if name not in (*TRL_PARAMETERS, *PART_PARAMETERS)]

    def verl_fields(self, prompt: Prompt) -> dict[str, Any]:
        """Return what a function in verl's form gets from a row. Raise an error if a field that it needs is missing."""
        required = {name.removesuffix("s") for name in self.signature.required}
        if prompt.data_source is None and "data_source" in required:
            raise prompt.location.error(f"reward {self.reward.title} needs the column 'data_source'")
        return {
            "data_source": prompt.data_source,
            "ground_truth": ground_truth(prompt, self.reward, "ground_truth" in required or bool(self.reward.column)),
            "extra_info": prompt.row_with_nulls.get("extra_info") or {},
        }

    def submit(
        self,
        prompt: Prompt,
        completions: Sequence[str],
        responses: Sequence[Response] = (),
        step_counts: tuple[int, int] = (0, 0),
    ) -> PendingScores[list[Reply]]:
        """Start scoring. `responses` has the parts and the ids of each completion, for a function that takes them."""
        parts = {
            "reasonings": [each.reasoning for each in responses],
            "final_answers": [each.final_answer for each in responses],
        }
        parts = {name: values for name, values in parts.items() if name in self.signature.named}
        calls: list[Call]
        if self.signature.form == "positional":
            row = {"gold": gold_answer(prompt, self.reward)} if self.reward.kind == "math" else prompt.row
            calls = [([[prompt.text] * len(completions), list(completions), [row] * len(completions)], parts)]
        elif self.signature.form == "trl":
            trainer_state = {"global_step": step_counts[0], "max_steps": step_counts[1]}
            state = {"completion_ids": [list(each.tokens) for each in responses], "trainer_state": trainer_state}
            calls = [([], self._trl_keywords(prompt, completions) | state | parts)]
        else:
            calls = self._verl_calls(prompt, completions)
        calls = [(arguments, keywords | self.keywords) for arguments, keywords in calls]
        has_images = self.reward.kind == "function" and bool(image_parts(prompt.chat))
        requests = [{"calls": calls, "count": len(completions), "has_images": has_images}]
        if self.signature.form == "verl" and self.signature.is_async:
            requests = [{"calls": [each], "count": 1} for each in calls]
        return PendingScores(gather([self.workers.submit(request) for request in requests]), _read_scores)

    def offload(self) -> None:
        """Do nothing, because the child processes hold no GPU memory."""

    def close(self) -> None:
        self.workers.close()

    def _trl_keywords(self, prompt: Prompt, completions: Sequence[str]) -> dict[str, Any]:
        row = prompt.row_with_nulls
        hidden = {"prompt", "completion"} - set(self.signature.named)
        is_chat = is_conversational(prompt)
        return {name: [value] * len(completions) for name, value in row.items() if name not in hidden} | {
            "prompts": [prompt.chat if is_chat else prompt.text] * len(completions),
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in completions],
        }

    def _verl_calls(self, prompt: Prompt, completions: Sequence[str]) -> list[Call]:
        fields = self.verl_fields(prompt)
        calls = [fields | {"solution_str": text} for text in completions]
        if self.signature.form == "verl_batch":
            calls = [{f"{name}s": [each[name] for each in calls] for name in [*fields, "solution_str"]}]
        named, takes_kwargs = self.signature.named, self.signature.takes_kwargs
        return [([], {name: value for name, value in each.items() if takes_kwargs or name in named}) for each in calls]


def _read_scores(finished: Future[list[Reply]]) -> list[Any]:
    return [score for reply in finished.result() for score in _raise_on_error(reply)["scores"]]


def _raise_on_error(reply: Reply) -> Reply:
    if "error" in reply:
        raise RewardError(reply["error"])
    return reply
