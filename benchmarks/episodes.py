"""Episodes of 10 turns whose history is rewritten: the update with and without sharing, and a rollout with slow tools.

`update` compares one step's forward and backward pass with `train.share_prefixes` on and off, in alternation.
`rollout` compares a rollout with the episode whose tools are slowest, which is then run alone.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.race import spread
from benchmarks.sharing import time_updates
from megalign.config.loading import load_run
from megalign.data.prompts import Prompt, group_prompts
from megalign.generation.generator import FixedWeightsGenerator
from megalign.platform import ranks
from megalign.rewards.scoring import Rewards
from megalign.rollout.sampler import Sampler
from megalign.run_context import RunContext
from megalign.tools.toolbox import Toolbox
from megalign.training.build import build_sampler
from megalign.training.job import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT = Path(__file__).with_name("episodes_agent.py")
TURNS, TURN_TOKENS = 10, 12
MIN_SPEEDUP, MAX_SLOWDOWN = 5, 1.3


@contextmanager
def sampler_for(model: str, rows: list[dict], samples: int) -> Iterator[tuple[Sampler, list[Prompt]]]:
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = [f"model={model}", f"data.train={data}", f"rollout.agent={AGENT}:agent", "precision=fp32"]
        keys += [f"rollout.samples={samples}", f"rollout.max_turn_tokens={TURN_TOKENS}", "reinforce.baseline=none"]
        job, context = Job.prepare(load_run("reinforce", keys)), RunContext()
        ranks.connect()
        toolbox = stack.enter_context(closing(Toolbox(job.tools)))
        sampler = stack.enter_context(
            closing(build_sampler(job, tuple, Rewards([], "fp32", context), toolbox, context, None))
        )
        weights = ((name, job.checkpoint.tensor(name)) for name in job.checkpoint.architecture.shapes)
        sampler.generator = FixedWeightsGenerator(sampler.generator, weights)
        yield sampler, group_prompts(job.data.train[:])


def update(args: argparse.Namespace) -> bool:
    with sampler_for(args.model, [{"rules": 20, "delays": [0] * TURNS}], args.episodes or 2) as (sampler, prompts):
        (answers,) = sampler.generate(prompts, sampler.settings, [0])
    groups = [[answer.sample()] for answer in answers]
    branches = [length for (sample,) in groups for length in sample.branch_lengths]
    print(f"{len(groups)} episodes with {len(branches)} branches of {min(branches)} to {max(branches)} tokens")

    # Without sharing, a whole episode takes too much memory, so each call is packed on its own. The loss is the same.
    calls = [[branch] for (sample,) in groups for branch in sample.branches()]
    shared, unshared = time_updates(args.model, groups, calls, microbatch_tokens=1024)
    speedups = (unshared / shared).tolist()
    print(f"with sharing, the update runs at {spread(speedups, 2, 'x')} the speed")
    return statistics.median(speedups) >= MIN_SPEEDUP


def rollout(args: argparse.Namespace) -> bool:
    delays = np.random.default_rng(0).lognormal(np.log(args.median), 1, (args.episodes or 16, TURNS))
    rows = [{"rules": 2, "delays": each.tolist()} for each in [np.zeros(1)] * 4 + list(delays)]
    with sampler_for(args.model, rows, 1) as (sampler, prompts):

        def timed(batch: list[Prompt]) -> tuple[float, list]:
            started = time.perf_counter()
            groups = sampler.generate(batch, sampler.settings, [0])
            assert all(answer.trajectory.ending == "done" for (answer,) in groups), "an episode has reached a limit"
            return time.perf_counter() - started, [answer.trajectory.seconds for (answer,) in groups]

        # The first four rows only start the workers.
        timed(prompts[:4])
        together, each = timed(prompts[4:])
        alone, _ = timed([prompts[4 + int(delays.sum(1).argmax())]])
    print(f"the tools take {delays.sum(1).max():.1f} s in the slowest episode, {delays.max(0).sum():.1f} s in lockstep")
    print(f"{len(delays)} episodes: {together:.1f} s; the slowest: {max(each):.1f} s among them, {alone:.1f} s alone")
    print(f"the rollout takes {together / alone:.2f} times as long as its slowest episode alone")
    return together / alone <= MAX_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["update", "rollout"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--episodes", type=int, help="by default, 2 for update and 16 for rollout")
    parser.add_argument("--median", type=float, default=1.5, help="of the tools' log-normal times, in seconds")
    args = parser.parse_args()
    raise SystemExit(not {"update": update, "rollout": rollout}[args.part](args))


if __name__ == "__main__":
    main()
