import pytest
import torch

from megalign import Batch, Sample, UserError
from megalign.engine.batch import Totals

ONE = Sample([5, 6], [0, 1], {"weight": 2, "advantages": [7]})
THREE = Sample([5, 6, 7, 8], [0, 1, 1, 1], {"weight": 3, "advantages": [1, 2, 3]})


@pytest.fixture
def batch():
    """One group of a step that has three."""
    return Batch([[ONE, THREE]], Totals.of([[ONE, THREE], [THREE], [THREE]]), torch.device("cpu"))


def test_values_are_stacked_and_padded_with_zeros(batch):
    assert batch["weight"].tolist() == [2, 3]
    assert batch["advantages"].tolist() == [[7, 0, 0], [1, 2, 3]]
    assert batch.mask.tolist() == [[True, False, False], [True, True, True]]


def test_means_divide_by_the_whole_step_and_ignore_padding(batch):
    assert batch.token_mean(torch.tensor([[2, torch.nan, torch.inf], [1, 1, 1]])) == 5 / 10
    assert batch.sample_mean(torch.tensor([1.0, 2.0])) == 3 / 4
    assert batch.group_mean(torch.tensor([True])) == pytest.approx(1 / 3)


def test_a_mean_over_the_wrong_things_is_refused(batch):
    with pytest.raises(UserError, match=r"group_mean takes shape \[1\]"):
        batch.group_mean(torch.ones(2))
    with pytest.raises(UserError, match="'returns'"):
        batch["returns"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [0]), "one length"),
        (([], []), "one length"),
        (([1, 2], [1, 1]), "first token"),
        (([1, 2, 3], [0, 0, 1], {"advantages": [1, 2, 3]}), "advantages has shape"),
    ],
)
def test_a_sample_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        Sample(*arguments)
