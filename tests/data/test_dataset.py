import pytest

from megalign import UserError
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import Loader
from megalign.data.order import Order
from megalign.data.settings import Data
from tests.models import VOCABULARY, sums, tiny_tokenizer, write_rows


@pytest.fixture
def load(tmp_path):
    def load(rows, pairs=False, vocabulary=VOCABULARY, **settings):
        data = Data(train=str(write_rows(tmp_path / "rows.jsonl", rows)), **settings)
        return Loader(data, ChatEncoder(tiny_tokenizer(), {}), pairs, 64, vocabulary).load(seed=0)

    return load


@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_a_prompt_over_the_limit_is_dropped_and_counted_and_all_dropped_is_an_error(load, overlong):
    long = {"prompt": "x" * 200, "completion": "y"}
    train, _ = load([long, *sums(1)], overlong=overlong)
    assert (train.rows, train.dropped.total()) == ([1], 1)
    with pytest.raises(UserError, match=r"no usable row: 2 dropped .*max_length=64"):
        load([long, long], overlong=overlong)


def test_truncation_keeps_one_prompt_and_some_of_both_answers(load):
    train, _ = load([{"prompt": "hello", "chosen": "c" * 4, "rejected": "r" * 200}], pairs=True, overlong="truncate")
    ((chosen, rejected),) = train.groups
    prompt = len("S[user]helloE[assistant]")
    assert chosen.tokens[:prompt].tolist() == rejected.tokens[:prompt].tolist()
    assert (chosen.scored, rejected.scored, len(rejected.tokens)) == (5, 64 - prompt, 64)


def test_a_pair_of_identical_answers_is_dropped_and_counted(load):
    train, _ = load([{"prompt": "a", "chosen": "b", "rejected": "b"}, *sums(1, pairs=True)], pairs=True)
    assert (train.rows, train.dropped) == ([1], {"identical answers": 1})


def test_rows_that_do_not_suit_the_method_or_the_model_are_refused(load):
    with pytest.raises(UserError, match="line 1: this method needs a chosen and a rejected answer"):
        load(sums(1), pairs=True)
    with pytest.raises(UserError, match="line 1: this method needs one answer"):
        load(sums(1, pairs=True))
    with pytest.raises(UserError, match=r"line 1: the tokenizer gives id \d+, but the model has 50 tokens"):
        load(sums(1), vocabulary=50)
    with pytest.raises(UserError, match="it is empty"):
        load([])


def test_a_held_out_fraction_is_never_trained_on(load):
    train, evals = load(sums(10), eval="0.3")
    assert len(evals["eval"].rows) == 3
    assert sorted(train.rows + evals["eval"].rows) == list(range(10))
    with pytest.raises(UserError, match="leaves none"):
        load(sums(1), eval=0.5)


def test_each_epoch_holds_every_row_once_in_a_new_order():
    batches = [Order(rows=10, batch_size=4, shuffle=True, seed=3).batch(step) for step in range(1, 7)]
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert Order(10, 4, shuffle=True, seed=4).batch(1) != batches[0]
    assert Order(10, 4, shuffle=False, seed=3).batch(6) == [8, 9]


@pytest.mark.parametrize(
    ("file", "pairs", "rows"), [("instructions/train.jsonl", False, 252), ("math_pairs/train.jsonl", True, 379)]
)
def test_public_data_is_read_whole(file, pairs, rows, shared_data):
    data = Data(train=str(shared_data / file))
    train, _ = Loader(data, ChatEncoder(tiny_tokenizer(), {}), pairs, 10**6, VOCABULARY).load(seed=0)
    assert len(train.groups) == rows
