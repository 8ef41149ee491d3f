"""One method on the same rows in megalign and in TRL: the two commands, and whether their steps agree."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.turns import Contender, Result

HERE, LR = Path(__file__).parent, 1e-5
SAMPLES, NEW_TOKENS = 8, 64


@dataclass(frozen=True)
class Race:
    title: str
    method: str
    batch: int
    """Rows a step."""
    peers: list[dict[str, Any]]
    """TRL's settings to try, the best first."""
    ours: dict[str, Any] = field(default_factory=dict)
    generates: bool = True
    """Whether an online method's sampling is timed."""
    lead: float = 1.6
    """Roughly the ratio to expect. The longer run gets the longer turns, so that both span one stretch of time."""
    programs: tuple[list[str], list[str]] = (["-m", "megalign"], ["-m", "benchmarks.peer"])
    """Python's arguments that start megalign and TRL."""
    new_tokens: int = NEW_TOKENS
    image_side: int | None = None
    """If the rows have images, the longest side in pixels to which TRL's processor scales them."""

    def megalign(self, folder: Path, model: str, steps: int, turn: float, **more: Any) -> Contender:
        """`folder` holds rows.jsonl. Only a run without `more` settings leaves its answers for TRL."""
        output = folder / f"megalign-{len(list(folder.iterdir()))}"
        settings = {
            "model": model,
            "output": output,
            "data.train": folder / "rows.jsonl",
            "data.shuffle": False,
            "train.steps": steps,
            "train.batch_size": self.batch,
            "checkpoint.keep": 0,
            "optim.lr": LR,
        }
        method = self.method
        if method == "grpo":
            method, settings["rewards"] = f"{HERE / 'recorded.py'}:Recorded", f"{HERE / 'recorded.py'}:letters"
            settings |= {"rollout.samples": SAMPLES, "rollout.max_new_tokens": self.new_tokens}
        arguments = [f"{key}={value}" for key, value in (settings | self.ours | more).items()]
        environment = {"ANSWERS": str(output if more else folder)}
        return Contender("megalign", [*self.programs[0], "train", method, *arguments], output, turn, environment)

    def trl(self, folder: Path, model: str, steps: int, turn: float, settings: dict[str, Any]) -> Contender:
        output, online = folder / f"trl-{len(list(folder.iterdir()))}", self.method == "grpo"
        config = {"output_dir": str(output), "max_steps": steps, "learning_rate": LR, "per_device_train_batch_size": 1}
        config |= settings | ({"num_generations": SAMPLES, "max_completion_length": self.new_tokens} if online else {})
        rows = self.batch * (SAMPLES if online else 1)
        config["gradient_accumulation_steps"] = rows // config["per_device_train_batch_size"]
        given = {"method": self.method, "model": model, "rows": str(folder / "rows.jsonl"), "config": config}
        given |= {"answers": str(folder), "generates": self.generates, "image_side": self.image_side}
        # megalign's command asks for huge pages, so the peer gets them too.
        return Contender("TRL", [*self.programs[1], json.dumps(given)], output, turn, {"THP_MEM_ALLOC_ENABLE": "1"})


def write_rows(folder: Path, rows: list[dict[str, Any]]) -> None:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def ratios(slower: Result, faster: Result) -> list[float]:
    """Step by step, since steps differ in their rows. The first has the warming up, and is left out."""
    return [long / short for long, short in zip(slower.seconds[1:], faster.seconds[1:], strict=True)]


def spread(values: list[float], digits: int = 2, unit: str = "") -> str:
    median, least, most = (f"{each(values):.{digits}f}" for each in (statistics.median, min, max))
    return f"{median}{unit} ({least}-{most})"


def disagreement(one: Result, other: Result) -> float:
    """The worst step's: of its loss, or of its gradient's norm as a share of that."""
    return max(
        max(abs(ours["loss"] - theirs["loss"]), abs(ours["grad_norm"] / theirs["grad_norm"] - 1))
        for ours, theirs in zip(one.lines, other.lines, strict=True)
    )
