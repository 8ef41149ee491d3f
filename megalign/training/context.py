"""The `RunContext` of a training run. It decides when the run stops and when it saves."""

import time
from collections.abc import Iterable
from signal import Signals

from megalign.data.images.image import Image
from megalign.monitoring.console import ProgressDisplay
from megalign.platform import ranks, signals, stall
from megalign.run_context import RunContext
from megalign.training.checkpointing.index import Progress
from megalign.training.checkpointing.saver import CheckpointSaver
from megalign.training.job import Job, ScheduledPhase
from megalign.training.run_folder import RunFolder
from megalign.training.time_limit import TimeLimit

SAVE_SECONDS = 30 * 60
"""The time between checkpoints if `checkpoint.every` is not set."""
HUNG_SECONDS = 10
"""How long a reward or a tool may be silent before the time limit abandons even the first step after a start."""


class StopRequested(Exception):
    """A signal or the time limit stops the run. It is raised on every rank, and the current step is dropped."""


class TrainingContext(RunContext):
    """The context through which a training run prints, saves its rollouts, and checks whether to stop or to save.

    It can print from the start, but the checks work only once `begin` has been called.
    """

    def __init__(self, job: Job, folder: RunFolder, display: ProgressDisplay, deadline: float | None) -> None:
        self.job, self.folder, self.display, self.time_limit = job, folder, display, TimeLimit(deadline)

    def begin(self, progress: Progress, saver: CheckpointSaver) -> None:
        self.progress, self.saver, self.first_step = progress, saver, progress.step
        self.last_save_time, self.save_is_overdue = time.time(), False

    def print(self, text: str) -> None:
        self.display.print(text)

    def step_counts(self) -> tuple[int, int]:
        return self.progress.step, self.job.steps

    def save_rollout(self, step: int, lines: Iterable[str]) -> None:
        self.folder.save_rollout(step, lines)

    def save_thumbnails(self, images: Iterable[Image]) -> None:
        self.folder.save_thumbnails(images)

    def check_stop(self) -> None:
        """Check for a stop in the middle of a step.

        A stop here loses the step's work. So the time limit causes one only at the last moment, and never during the
        first step after a start.
        """
        is_first_step = self.progress.step == self.first_step
        self._agree_to_stop(not is_first_step and self.time_limit.must_save_now(self.saver.seconds))

    def check_stop_while_waiting(self, seconds: float) -> None:
        if seconds < HUNG_SECONDS:
            self.check_stop()
        else:
            self._agree_to_stop(self.time_limit.must_save_now(self.saver.seconds))

    def check_stop_before_work(self) -> None:
        """Check before a step, a part of an evaluation or a shard of the export, and stop if it might not fit."""
        self._agree_to_stop(self.time_limit.too_late_to_start(self.saver.seconds))

    def save_if_due(self, phase: ScheduledPhase) -> None:
        if self._save_is_due(phase):
            self.saver.start(self.progress)
            self.last_save_time = time.time()

    def _save_is_due(self, phase: ScheduledPhase) -> bool:
        settings, step, best = self.job.run.checkpoint, self.progress.step, self.progress.best
        # A fork cannot rely on its source to keep the checkpoint that it started from.
        just_forked = step == self.first_step > 0 and self.saver.saved is None
        if just_forked or (best and best.step == step):
            return True
        if step == phase.last_step > 0:
            return settings.keep > 0 or step < self.job.steps
        return step > self.first_step and (step % settings.every == 0 if settings.every else self.save_is_overdue)

    def _agree_to_stop(self, out_of_time: bool) -> None:
        """Share what each rank has noticed, so that all of them act at the same point."""
        stall.heartbeat()
        overdue = time.time() - self.last_save_time > SAVE_SECONDS
        signal, late, save_failed, overdue_anywhere = map(
            max, ranks.gather_numbers(signals.received() or 0, out_of_time, self.saver.failure is not None, overdue)
        )
        self.save_is_overdue = bool(overdue_anywhere)
        if save_failed:
            self.saver.wait()
        if late or signal:
            raise StopRequested("train.time_limit" if late else Signals(int(signal)).name)
