"""Time training runs against each other on a machine whose speed drifts.

A shared machine's speed can halve for minutes, so runs made one after the other do not compare. Here they take turns
of a few seconds: one runs while the others are stopped, and each is charged only for its own turns.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Result:
    name: str
    seconds: list[float]
    """Of each step, with its share of any pass made ahead."""
    lines: list[dict]
    peak_gb: float


class Contender:
    """A Python command that adds a line to `output/metrics.jsonl` as it ends each piece of work."""

    def __init__(
        self, name: str, arguments: list[str], output: Path, turn: float, variables: dict | None = None
    ) -> None:
        self.name, self.turn = name, turn
        self.metrics, self.log = output / "metrics.jsonl", output.with_suffix(".log")
        self.turns: list[tuple[float, float]] = []
        self.lines: list[tuple[float, dict]] = []
        with self.log.open("w") as file:
            environment = os.environ | (variables or {})
            self.process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file, env=environment)
        self.process.send_signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        started, ended = time.perf_counter(), 0
        os.kill(self.process.pid, signal.SIGCONT)
        while not ended and time.perf_counter() - started < self.turn:
            time.sleep(POLL_SECONDS)
            ended, status, self.usage = os.wait4(self.process.pid, os.WNOHANG)
            complete = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
            self.lines += [(time.perf_counter(), json.loads(line)) for line in complete[len(self.lines) :]]
        self.turns.append((started, time.perf_counter()))
        if not ended:
            os.kill(self.process.pid, signal.SIGSTOP)
            return
        self.process.returncode = os.waitstatus_to_exitcode(status)
        if self.process.returncode:
            sys.exit(f"{self.name} failed:\n{self.log.read_text()}")

    def charged(self, end: float, seconds: float) -> float:
        """A line's `seconds` are the clock's: take out the time spent stopped."""
        return sum(max(0, min(stop, end) - max(start, end - seconds)) for start, stop in self.turns)

    def result(self, untimed: Sequence[str] = ()) -> Result:
        """`untimed` names the phases that a step begins with, and that do not count."""
        steps = [
            (self.charged(end, line["seconds"] - sum(line.get(f"{phase}_seconds", 0) for phase in untimed)), line)
            for end, line in self.lines
            if "loss" in line
        ]
        ahead = sum(self.charged(end, line["seconds"]) for end, line in self.lines if "loss" not in line)
        seconds = [own + ahead / len(steps) for own, _ in steps]
        return Result(self.name, seconds, [line for _, line in steps], self.usage.ru_maxrss * 1024 / 1e9)


def take_turns(contenders: list[Contender]) -> None:
    try:
        while running := [contender for contender in contenders if contender.process.returncode is None]:
            for contender in running:
                contender.take_turn()
    finally:
        for contender in contenders:
            contender.process.kill()
