"""The one training loop, as each rank runs it."""

import math
import time
from collections.abc import Iterator, Mapping

from torch import Tensor

from megalign.bridge import export
from megalign.engine.batch import Totals
from megalign.errors import NonFiniteError
from megalign.platform import ranks, signals
from megalign.training.clock import Clock, Stop
from megalign.training.display import Display
from megalign.training.job import Job
from megalign.training.resume import check_best, choose_checkpoint
from megalign.training.run_folder import RunFolder
from megalign.training.saved import Best, Progress
from megalign.training.saver import Saver

SAVE_SECONDS = 30 * 60
"""Between checkpoints, without `checkpoint.every`."""
EVAL_BATCHES = 4
"""A run can stop after each so many batches of an evaluation."""


class Loop:
    def __init__(self, job: Job, folder: RunFolder, display: Display, deadline: float | None) -> None:
        self.job, self.folder, self.display, self.leads = job, folder, display, ranks.rank() == 0
        self.engine = job.engine()
        self.recipe = job.recipe(self.engine)
        self.saver = Saver(job, folder, self.engine, self.recipe)
        saved = choose_checkpoint(job.run, folder, display.say)
        self.progress = self.saver.restore(saved) if saved else Progress()
        if saved:
            display.say(f"going on from {saved.path}")
        if self.leads:
            folder.go_back_to(self.progress, job.run.precision)
        self.progress.lines = ranks.gather(self.progress.lines)[0]
        self.first_step, self.saved_at, self.overdue = self.progress.step, time.time(), False
        self.clock = Clock(deadline)

    def run(self) -> None:
        job, progress = self.job, self.progress
        try:
            while True:
                if self._evaluation_is_due():
                    self._evaluate()
                if self._save_is_due():
                    self.saver.start(progress)
                    self.saved_at = time.time()
                if progress.step == job.steps:
                    break
                self._pause()
                self._step(progress.step + 1)
            self.saver.wait()
            self._export()
        except Stop as stop:
            if progress != Progress():
                self.saver.start(progress)
            self.saver.wait()
            self.display.say(f"stopped by {stop} at step {progress.step} of {job.steps}; the same command goes on")
        except NonFiniteError:
            self.saver.wait()
            raise

    def _step(self, step: int) -> None:
        started, lr = time.perf_counter(), self.job.run.optim.lr_at(step, self.job.steps)
        try:
            metrics = self.engine.forward_backward(self.recipe.prepare(self.job.batch(step)), self.recipe.loss)
            metrics["grad_norm"] = self.engine.step(lr)
        except NonFiniteError as error:
            if self.progress.skipped >= (limit := self.job.run.train.skip_non_finite):
                raise NonFiniteError(f"step {step}: {error} (train.skip_non_finite allows {limit})") from None
            self.progress.skipped += 1
            metrics = {"loss": math.nan, "grad_norm": math.nan, "skipped": 1}
        self.progress.step = step
        self._log({"step": step, **metrics, "lr": lr, "seconds": time.perf_counter() - started})

    def _evaluation_is_due(self) -> bool:
        step, every = self.progress.step, self.job.run.train.eval_every
        wanted = self.progress.evaluated < 0 or self.progress.eval_rows or step == self.job.steps
        return bool(self.job.evals and self.progress.evaluated < step and (wanted or (every and step % every == 0)))

    def _evaluate(self) -> None:
        progress, size = self.progress, EVAL_BATCHES * self.job.run.train.batch_size
        for prefix, dataset in self.job.evals.items():
            totals = Totals.of(dataset.groups)
            for start in range(progress.eval_rows.get(prefix, 0), len(dataset.groups), size):
                self._pause()
                groups = self.recipe.prepare(dataset.groups[start : start + size])
                for name, share in self.engine._evaluate_part(groups, self.recipe.loss, totals).items():
                    if name not in ("tokens", "computed_tokens"):
                        progress.eval_sums[f"{prefix}/{name}"] = progress.eval_sums.get(f"{prefix}/{name}", 0) + share
                progress.eval_rows[prefix] = start + len(groups)
        metrics = progress.eval_sums
        progress.evaluated, progress.eval_rows, progress.eval_sums = progress.step, {}, {}
        self._judge(metrics)
        self._log({"step": progress.step, **metrics})

    def _judge(self, metrics: Mapping[str, float]) -> None:
        """A loss is best at its lowest, and any other metric at its highest."""
        name, best = self.job.run.checkpoint.best, self.progress.best
        if name is None:
            return
        check_best(self.job.run, metrics)
        value, sign = metrics[name], -1 if name.endswith("loss") else 1
        improves = best is None or best.metric != name or sign * value > sign * best.value
        if self.progress.step and math.isfinite(value) and improves:
            self.progress.best = Best(metric=name, step=self.progress.step, value=value)

    def _save_is_due(self) -> bool:
        settings, step = self.job.run.checkpoint, self.progress.step
        # A fork cannot count on its source to keep the checkpoint that it started from.
        just_forked = step == self.first_step > 0 and self.saver.saved is None
        if just_forked or (self.progress.best and self.progress.best.step == step):
            return True
        if step == self.job.steps:
            return settings.keep > 0
        return step > self.first_step and (step % settings.every == 0 if settings.every else self.overdue)

    def _pause(self) -> None:
        """Between two pieces of work, ranks agree on what any of them has noticed."""
        signal = signals.received()
        reason = signal.name if signal else "train.time_limit" * self.clock.is_late(self.saver.seconds)
        noticed = ranks.gather((reason, self.saver.failure is not None, time.time() - self.saved_at > SAVE_SECONDS))
        reasons, failures, overdue = zip(*noticed, strict=True)
        self.overdue = any(overdue)
        if any(failures):
            self.saver.wait()
        if any(reasons):
            raise Stop(max(reasons))

    def _export(self) -> None:
        def interruptible(weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
            size = shards = 0
            for name, tensor in weights:
                yield name, tensor
                if (size := size + tensor.nbytes) > export.SHARD_BYTES:
                    size, shards = tensor.nbytes, shards + (size > tensor.nbytes)
                    # Only after a new shard, so that each attempt gets further.
                    if shards > written:
                        self._pause()

        folder, run = self.folder, self.job.run
        workplace = folder.export_workplace(self.progress.step, run.precision)
        if self.leads:
            folder.flush_metrics()
            with folder.writing():
                workplace.mkdir(exist_ok=True)
        written = ranks.gather(export.shards_in(workplace))[0]
        if run.lora.rank:
            self.engine.save(folder.adapter, adapter=True)
        self.engine._export(folder.model, interruptible(self.engine.hf_weights()), workplace)
        if self.leads and folder.checkpoints.exists():
            folder.prune(run.checkpoint.keep, self.progress)
        self.display.say(f"saved {folder.model}")

    def _log(self, line: Mapping[str, float]) -> None:
        self.progress.lines += 1
        if self.leads:
            self.folder.log(line)
            self.display.show(line)
