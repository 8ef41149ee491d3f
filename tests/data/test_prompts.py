import pytest

from megalign import UserError
from megalign.data.chat import ChatEncoder
from megalign.data.prompts import PromptLoader, prompts_of
from megalign.data.settings import Data
from tests.models import VOCABULARY, tiny_tokenizer, write_rows

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}


def load(**settings):
    return PromptLoader(Data(**settings), ChatEncoder(tiny_tokenizer(), {}), False, 64, VOCABULARY).load(0)[0]


@pytest.mark.parametrize(
    "row",
    [
        "Hi",
        {"Prompt": "Hi", "completion": "Yes?"},
        {"prompt": [USER], "chosen": "a", "rejected": "b"},
        {"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "No"}]},
        {"messages": [USER, REPLY]},
        {"instruction": "Hi", "input": None},
        {"question": "Hi", "answer": "#### 4"},
        {"input": "Hi", "output": "Yes?"},
        {"text": "Hi"},
    ],
)
def test_a_row_of_any_format_gives_its_prompt_and_none_of_its_answer(row):
    (prompt,) = prompts_of(load(prompts=[row]).groups)
    assert (tiny_tokenizer().decode(prompt.tokens), prompt.text, prompt.scored) == (
        "<s>[user]Hi</s>[assistant]",
        "Hi",
        0,
    )


def test_a_long_prompt_is_dropped_and_counted_and_a_changed_column_is_a_changed_file(tmp_path):
    def with_answer(answer):
        return load(
            train=str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * 200}, {"prompt": "Hi", "answer": answer}]))
        )

    assert (with_answer(1).rows, with_answer(1).dropped) == ([1], {"longer than data.max_length=64": 1})
    assert with_answer(1).fingerprint() == with_answer(1).fingerprint() != with_answer(2).fingerprint()


@pytest.mark.parametrize(
    ("row", "message"), [({"query": "Hi"}, "hold no prompt"), ({"messages": [REPLY]}, "no user turn")]
)
def test_a_row_without_a_prompt_is_named(row, message):
    with pytest.raises(UserError, match=f"data.prompts, item 2: .*{message}"):
        load(prompts=["Hi", row])


@pytest.mark.parametrize("key", ["instruction", "question"])
def test_a_passage_stays_with_its_question(key):
    assert prompts_of(load(prompts=[{key: "Who?", "context": "Ada did."}]).groups)[0].text == "Who?\n\nAda did."
