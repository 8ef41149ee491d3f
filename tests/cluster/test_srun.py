import pytest

from megalign.platform.slurm import place

BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "20", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
TASK = BATCH | {"SLURM_PROCID": "17", "SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_STEP_ID": "0"}
TASK |= {"SLURM_STEP_NUM_TASKS": "20", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_STEP_NODELIST": "gpu[08-09],big1"}


def test_a_task_of_a_step_is_a_rank():
    found = place(TASK)
    assert found.pop("MASTER_PORT") != place(TASK | {"SLURM_STEP_ID": "1"})["MASTER_PORT"]
    assert found == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu08",
    }


@pytest.mark.parametrize(("hosts", "first"), [("a,b[1-2]", "a"), ("r[1,3]-n[07-09,12],c", "r1-n07"), ("solo", "solo")])
def test_rank_0_is_on_the_first_host(hosts, first):
    assert place(TASK | {"SLURM_STEP_NODELIST": hosts})["MASTER_ADDR"] == first


@pytest.mark.parametrize(
    "variables",
    [
        {},
        BATCH,
        TASK | {"SLURM_STEP_NUM_TASKS": "1"},
        TASK | {"SLURM_STEP_ID": "4294967290"},
        TASK | {"SLURM_PTY_PORT": "40000"},
        TASK | {"RANK": "3"},
    ],
    ids=["no SLURM", "a batch script", "one task", "salloc's shell", "srun --pty", "torchrun"],
)
def test_nothing_else_is(variables):
    assert place(variables) == {}
