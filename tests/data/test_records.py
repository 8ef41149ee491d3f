import json
import re

import pytest

from megalign import UserError
from megalign.data import files
from megalign.data.records import read_records
from tests.models import write_rows

USER, YES, NO = (
    {"role": role, "content": content}
    for role, content in [("user", "Ça va?\n\nTell\u2028me"), ("assistant", "1"), ("assistant", "No")]
)
TEXT = USER["content"]
LINE = json.dumps({"prompt": TEXT, "completion": "1"}, ensure_ascii=False)


def chats(path, format=None):
    return [[record.prompt + answer for answer in record.answers] for record in read_records(str(path), format)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, YES], "id": 7},
        {"Messages": [{"Role": "User", "Content": TEXT}, YES | {"tool_calls": None}], "chosen": None},
        {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "text": "1"}]}]},
        {"instruction": "Ça va?", "input": "Tell\u2028me", "output": "1"},
        {"instruction": TEXT, "input": "", "output": 1},
        {"instruction": TEXT, "input": None, "output": "1"},
        {"prompt": TEXT, "completion": "1"},
        {"prompt": [USER], "completion": [YES]},
    ],
)
def test_every_format_of_one_answer_gives_the_same_chat(row, tmp_path):
    assert chats(write_rows(tmp_path / "rows.jsonl", [row])) == [[[USER, YES]]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TEXT, "chosen": "1", "rejected": "No"},
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": TEXT, "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
    ],
)
def test_every_format_of_a_pair_gives_the_same_chats(row, tmp_path):
    assert chats(write_rows(tmp_path / "rows.jsonl", [row])) == [[[USER, YES], [USER, NO]]]


def test_alpaca_history_comes_before_the_instruction(tmp_path):
    row = {"instruction": TEXT, "output": "1", "history": [[TEXT, "No"]]}
    assert chats(write_rows(tmp_path / "rows.jsonl", [row])) == [[[USER, NO, USER, YES]]]


def test_a_named_format_outranks_detection_and_a_system_field_opens_the_chat(tmp_path):
    row = {"system": "Be brief", "messages": [USER, YES], "chosen": "a", "rejected": "b"}
    system = {"role": "system", "content": "Be brief"}
    assert chats(write_rows(tmp_path / "rows.jsonl", [row]), "messages") == [[[system, USER, YES]]]


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}".encode(),
        f"{LINE}\r\n\r\n  \r\n{LINE}\r\n".encode("utf-8-sig"),
        f"{LINE}\r{LINE}\r".encode(),
        f"{LINE}\r\n{LINE}\r\n".encode("utf-16"),
        f"{LINE}\n{LINE}\n".encode("utf-16-be"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content, tmp_path):
    (tmp_path / "rows.json").write_bytes(content)
    assert chats(tmp_path / "rows.json") == [[[USER, YES]]] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "completion": ', "not JSON Lines"),
        (b"[1, 2]", "found a list"),
        (b'{"prompt": "caf\xe9", "completion": "b"}', "not UTF-8"),
        (b"[" * 50_000, "nested too deeply"),
        (b'"' + b"a" * 200_000, "at most 100,000 characters"),
        (b'{"question": "a"}', "the fields (question) are of no known format"),
        (b'{"instruction": "a", "output": null}', "no 'output'"),
        (b'{"instruction": {"a": 1}, "output": "b"}', "'instruction' must be text"),
        (b'{"instruction": "a", "output": NaN}', "'output' must be text"),
        (b'{"prompt": "a", "chosen": "b"}', "no 'rejected'"),
        (b'{"chosen": "a", "rejected": "b"}', "no 'prompt'"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "the role 'bot'"),
        (b'{"messages": [{"role": "assistant"}]}', "'content' must be text"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_reported_with_its_file_and_line(line, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100_000)
    (tmp_path / "rows.jsonl").write_bytes(f"{LINE}\n\n".encode() + line)
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 3: .*{re.escape(message)}"):
        chats(tmp_path / "rows.jsonl")
