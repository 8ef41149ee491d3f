"""The real servers under `submit`, on the SLURM of tests/slurm."""

import pytest

from tests.processes import until
from tests.servers.real import REPOSITORY, assert_trained_on_policy, colocated, grpo
from tests.slurm.cluster import Cluster, unpacked
from tests.slurm.test_training import log_of


@pytest.mark.parametrize(
    ("engine", "placement", "nodes"),
    [("vllm", ["workers.policy.nodes=1"], 1), ("sglang", [], 2)],
    ids=["worker", "colocated"],
)
def test_a_job_starts_its_servers_and_stops_them(
    engine, placement, nodes, installed, small, pytestconfig, tmp_path, tmp_path_factory
):
    output = tmp_path / "run"
    # SLURM makes sockets in its folder, and a socket's path has at most 107 bytes. `tmp_path` can be too long.
    with Cluster(unpacked(pytestconfig.cache.mkdir("slurm")), tmp_path_factory.mktemp("slurm")) as cluster:
        arguments = grpo(small(), output, *colocated(installed, engine), *placement, "slurm.attempts=1")
        before = len(cluster.processes())
        job = cluster.submit(*arguments, nodes=nodes, PYTHONPATH=str(REPOSITORY))
        assert cluster.end_of(job) == ("COMPLETED", 0), log_of(output, job)
        until(lambda: len(cluster.processes()) == before, 60, lambda: [each.cmdline() for each in cluster.processes()])
    assert_trained_on_policy(output, 3)
    assert sorted(path.name for path in output.glob("servers/*")) == (
        [] if placement else ["server_0.log", "server_1.log"]
    )
