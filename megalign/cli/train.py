import os
import signal
import time
from contextlib import nullcontext

from megalign.cli.arguments import Overrides, Source
from megalign.platform import signals
from megalign.platform.packages import require_bridge


def train(source: Source, overrides: Overrides = None) -> None:
    """Train a model, and export it to OUTPUT/model. Run the same command again to resume."""
    started = time.time()
    # A rank that a launcher has started cannot exit alone. It has to continue until it can tell the other ranks. It
    # keeps its handler to the end, since srun sends SIGTERM once one rank has failed, and that would hide the status.
    if is_launched := {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        signals.listen()

    from megalign.config.loading import load_run

    run = load_run(source, overrides or [])
    require_bridge()
    with nullcontext() if is_launched else signals.listening(_exit_before_training):
        from megalign.training import start

        start.train(run, started)


def _exit_before_training(number: signal.Signals) -> None:
    print(f"stopped by {number.name} before any training", flush=True)
    os._exit(0)
