"""Derive torchrun's environment variables from SLURM's, so that ranks can run under a bare `srun`."""

import os
import re
from collections.abc import Mapping

FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""The step ID from which SLURM numbers its special steps, such as a batch script or `salloc`'s shell."""
PORTS = range(20000, 30000)
"""The choices for `MASTER_PORT`. They lie below the ports that Linux gives to outgoing connections."""


def export_rank_variables() -> None:
    """Set the variables that torchrun would have set. Those that are there already stay, such as `MASTER_ADDR`."""
    for name, value in rank_variables(os.environ).items():
        os.environ.setdefault(name, value)


def tasks_in_step(environment: Mapping[str, str]) -> int:
    """Count the tasks that `srun` has started along with this one. A batch script or an interactive shell is alone."""
    # A batch script and a shell have SLURM_PROCID and SLURM_NTASKS too, so those do not show that this is a step.
    is_step = (
        0 <= int(environment.get("SLURM_STEP_ID", -1)) < FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environment
    )
    return int(environment.get("SLURM_STEP_NUM_TASKS", 1)) if is_step else 1


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return torchrun's variables for one of several tasks, or nothing if another launcher numbers the ranks.

    Pyxis sets `RANK` and `LOCAL_RANK` from SLURM's variables and leaves the rest out. So those two do not show
    that a launcher has started this process.
    """
    if (tasks := tasks_in_step(environment)) == 1:
        return {}
    expected = {"RANK": environment["SLURM_PROCID"], "WORLD_SIZE": str(tasks)}
    if any(environment.get(name, value) != value for name, value in expected.items()):
        return {}
    return expected | {
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": _tasks_by_node(environment["SLURM_STEP_TASKS_PER_NODE"])[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": _first_host(environment["SLURM_STEP_NODELIST"]),
        # Jobs and steps that share a node must not share a port.
        "MASTER_PORT": str(
            PORTS[(int(environment["SLURM_JOB_ID"]) * 37 + int(environment["SLURM_STEP_ID"])) % len(PORTS)]
        ),
    }


def _first_host(hosts: str) -> str:
    """Return the first host of a list such as `gpu[007-009,012],big1`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_by_node(counts: str) -> list[str]:
    """Expand SLURM's task counts into one for each node: `8(x3),4` gives 8, 8, 8, 4."""
    return [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]
