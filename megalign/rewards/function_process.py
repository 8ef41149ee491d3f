"""The entry point of the child process that loads a reward function, calls it and checks its result."""

import json
import math
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any

from megalign.platform.user_code import user_file
from megalign.platform.user_code.process import CallError, Service, call, call_async, serve
from megalign.rewards.signature import Form, read_signature

BUILT_IN = {
    "math": "megalign.rewards.math_answer:math_reward",
    "format": "megalign.rewards.answer_format:format_reward",
    "reasoning-gym": "megalign.rewards.gym_answer:gym_reward",
}
MAX_KEYS, MAX_TEXT_CHARACTERS = 100, 1000
"""The limits on one answer's dict: how many keys it may have, and the length to which a text in it is cut."""


@dataclass(frozen=True)
class _Reward:
    """A loaded function. A request holds its `calls`, each as arguments and keywords, and the `count` of answers."""

    function: Callable[..., Any]
    source: str
    form: Form

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        calls, logged = self._prepare(request)
        return self._reply([call(self.source, self.function, *args, **named) for args, named in calls], logged)

    async def answer_async(self, request: dict[str, Any]) -> dict[str, Any]:
        calls, logged = self._prepare(request)
        results = [await call_async(self.source, self.function, *args, **named) for args, named in calls]
        return self._reply(results, logged)

    def _prepare(self, request: dict[str, Any]) -> tuple[list[Any], list[dict[str, Any]]]:
        """Return the calls, with the arguments of TRL that JSON cannot carry, and the dicts that those log to."""
        logged: list[dict[str, Any]] = [{} for _ in range(request["count"])]

        def log_extra(column: str, values: list[Any]) -> None:
            for each, value in zip(logged, values, strict=False):
                each[column] = value

        if request.get("has_images") and self.form in ("trl", "positional"):
            _decode_images(*request["calls"][0])
        if self.form == "trl":
            ((_, named),) = request["calls"]
            named["trainer_state"] = SimpleNamespace(**named["trainer_state"])
            named["log_extra"] = log_extra
            named["log_metric"] = lambda name, value: log_extra(name, [value] * len(logged))
        return request["calls"], logged

    def _reply(self, results: list[Any], logged: list[dict[str, Any]]) -> dict[str, Any]:
        scores = results if self.form == "verl" else _split_by_answer(results[0])
        # Checked here too, so that a huge list is never sent to the rank.
        if len(scores) != len(logged):
            raise CallError(f"returned {len(scores)} scores for {len(logged)} completions")
        return {"scores": [self._read_score(score, extra) for score, extra in zip(scores, logged, strict=True)]}

    def _read_score(self, result: Any, logged: dict[str, Any]) -> float | dict[str, Any] | None:
        """Return one answer's result as JSON: a number, a dict with a `score`, or None if the reward does not apply."""
        values = dict(result) if isinstance(result, Mapping) else {"score": result}
        if "score" not in values:
            raise CallError(f"returned a dict without the key 'score': {repr(result)[:80]}")
        if values["score"] is None and self.form == "trl":
            return None
        if (score := _as_number(values.pop("score"))) is None:
            raise CallError(f"returned {repr(result)[:80]}, not a number or a dict whose 'score' is one")
        if (acc := values.get("acc")) is not None and not (
            (number := _as_number(acc)) is not None and 0 <= number <= 1
        ):
            raise CallError(f"returned the acc {repr(acc)[:80]}, which is not a boolean or a number from 0 to 1")
        if self.source == "math":
            values["acc"] = score
        values = {key: value for key, value in logged.items() if key not in ("score", "acc")} | values
        if len(values) > MAX_KEYS:
            raise CallError(f"returned {len(values)} keys for one answer, and may return at most {MAX_KEYS}")
        kept = {str(key): _loggable(value) for key, value in values.items() if value is not None}
        return kept | {"score": score} if kept else score


def _decode_images(arguments: list[Any], keywords: dict[str, Any]) -> None:
    """Put Pillow images in the lists that have an entry for each answer. The answers to one prompt share them."""
    # A function that is given text alone starts sooner without these imports.
    from megalign.data.images.parts import DIGEST_KEY, with_pillow_images

    for values in (*arguments, *keywords.values()):
        if isinstance(values, list) and values[1:] == values[:-1] and DIGEST_KEY in json.dumps(values[:1]):
            values[:] = [with_pillow_images(values[0])] * len(values)


def _split_by_answer(result: Any) -> list[Any]:
    """Return one item per answer, from a list or from a dict of lists."""
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(result, Mapping) and "score" in result:
            return [dict(zip(result, values, strict=True)) for values in zip(*result.values(), strict=True)]
        items = list(result)
        if not isinstance(result, Mapping | set | bytes) and not any(isinstance(item, str) for item in items):
            return items
    raise CallError(f"returned {repr(result)[:80]}, not a list of numbers")


def _as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return None if isinstance(value, str | bytes) else float(value)
    return None


def _loggable(value: Any) -> float | str:
    """Return a finite number as a float, and anything else as a short text."""
    number = _as_number(value)
    return number if number is not None and math.isfinite(number) else str(value)[:MAX_TEXT_CHARACTERS]


def _load(argument: str) -> Service:
    source, given = json.loads(argument)
    function = pkgutil.resolve_name(BUILT_IN[source]) if source in BUILT_IN else user_file.load(source)
    signature = read_signature(function, source, given)
    reward = _Reward(function, source, signature.form)
    return asdict(signature), reward.answer_async if signature.is_async else reward.answer


if __name__ == "__main__":
    serve(_load)
