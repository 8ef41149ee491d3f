from types import SimpleNamespace

from benchmarks.turns import Contender


def test_a_run_is_charged_for_its_own_turns_and_its_share_of_a_pass_ahead():
    run = object.__new__(Contender)
    vars(run).update(
        name="run",
        usage=SimpleNamespace(ru_maxrss=10**6),
        turns=[(0, 4), (10, 14), (20, 24)],
        lines=[
            (3, {"seconds": 2}),
            (11, {"seconds": 8, "a_seconds": 2, "loss": 0.5}),
            (23, {"seconds": 12, "loss": 0.25}),
        ],
    )
    assert run.result().seconds == [1 + 1 + 1, 3 + 3 + 1]
    assert run.result(untimed=["a"]).seconds == [1 + 1, 3 + 3 + 1]
