"""The one training loop."""

import time
from collections.abc import Mapping
from contextlib import nullcontext

from megalign.errors import NonFiniteError
from megalign.platform import ranks
from megalign.platform.launch import run_on_ranks
from megalign.training.job import Job
from megalign.training.progress import Display
from megalign.training.run_folder import RunFolder
from megalign.training.settings import Run


def train(run: Run) -> None:
    """Check all that can be checked, claim the output folder, and train on the ranks of the layout."""
    folder, leads = RunFolder(run), ranks.rank() == 0
    if leads:
        folder.check_free()
    job = Job.prepare(run)
    with folder.claimed(job.run) if leads else nullcontext():
        if leads:
            sets = "".join(f"\n{name}: {data.summary()}" for name, data in {"train": job.train, **job.evals}.items())
            print(job.describe() + sets, flush=True)
        run_on_ranks(job.ranks, _train_rank, job, folder)


def _train_rank(job: Job, folder: RunFolder) -> None:
    engine = job.engine()
    recipe = job.recipe(engine)
    steps, eval_every, leads = job.steps, job.run.train.eval_every, ranks.rank() == 0

    def log(line: Mapping[str, float]) -> None:
        if leads:
            folder.log(line)
            display.show(line)

    def evaluate(step: int) -> None:
        line: dict[str, float] = {}
        for prefix, dataset in job.evals.items():
            metrics = engine.evaluate(recipe.prepare(dataset.groups), recipe.loss)
            line |= {f"{prefix}/{name}": metrics[name] for name in metrics if name not in ("tokens", "computed_tokens")}
        if line:
            log({"step": step, **line})

    with Display(steps, quiet=not leads) as display:
        evaluate(0)
        for step in range(1, steps + 1):
            started, lr = time.perf_counter(), job.run.optim.lr_at(step, steps)
            try:
                metrics = engine.forward_backward(recipe.prepare(job.batch(step)), recipe.loss)
                grad_norm = engine.step(lr)
            except NonFiniteError as error:
                raise NonFiniteError(f"step {step}: {error}") from None
            log({"step": step, **metrics, "grad_norm": grad_norm, "lr": lr, "seconds": time.perf_counter() - started})
            if step == steps or (eval_every and step % eval_every == 0):
                evaluate(step)
    engine.save(folder.model)
    display.say(f"saved {folder.model}")
