"""Every kind of file, as people save it, gives the rows of a clean one."""

import csv
import gzip
import io
import json
from unittest import mock

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megalign import UserError
from megalign.data.readers import json_rows
from tests.datasets import load, scored_texts
from tests.models import sums, write_rows

ROWS = [{"prompt": 'Ça va; "oui",\n\nnon\u2028?', "completion": "007"}, {"prompt": "[1]", "completion": '{"a": 1}'}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def as_csv(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


SAVED_FILES = {
    "plain.json": "\n".join(LINES).encode(),
    "windows.jsonl": "\r\n\r\n  \r\n".join(LINES).encode("utf-8-sig") + b"\r\n\x1a",
    "mac.jsonl": "\r".join(LINES).encode(),
    "wide.jsonl": "\r\n".join(LINES).encode("utf-16"),
    "big_endian.jsonl": "\n".join(LINES).encode("utf-16-be"),
    "joined.jsonl": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "array.jsonl": json.dumps(ROWS, indent=1).encode("utf-16"),
    "lmflow.json": json.dumps({"type": "text2text", "instances": ROWS}).encode(),
    "sorted.json": json.dumps({"instances": ROWS, "type": "text2text"}, indent=2).encode(),
    "frame.json": json.dumps({"schema": {}, "data": ROWS}).encode(),
    "unnamed": gzip.compress("\n".join(LINES).encode()),
    "joined.csv": b"".join(as_csv([row], quoting=csv.QUOTE_ALL).encode("utf-8-sig") for row in ROWS),
    "plain.csv": as_csv().encode(),
    "excel.csv": ("sep=;\r\nA title;\r\n" + as_csv(delimiter=";").replace("\n\n", "\r\n\r\n") + ";\r\n").encode(
        "utf-8-sig"
    ),
    "wide.txt": as_csv(delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "indexed.csv.gz": gzip.compress(as_csv([{"": 0} | row for row in ROWS]).encode()),
    "capitals.csv": as_csv([{f" {key.title()}": value for key, value in row.items()} for row in ROWS]).encode(),
    "spaced.csv": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
    "plain.parquet": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED_FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED_FILES[name])
    assert load(tmp_path / name).fingerprint() == load(write_rows(tmp_path / "clean.jsonl", ROWS)).fingerprint()


def test_messages_and_tools_survive_a_table(tmp_path):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.name }}</s>{% endfor %}"
    chat = [{"role": "user", "content": "a", "name": "Ada"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": chat[:1], "completion": chat[1:], "tools": [{"properties": {key: 1}}]} for key in "xy"]
    (tmp_path / "rows.parquet").write_bytes(as_parquet(rows))
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    paths = [write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet", tmp_path / "rows.csv"]
    assert len({load(path, template=template).fingerprint() for path in paths}) == 1


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.fixed_dictionaries({"a": json_values}), max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_its_blocks_end(rows, block, indent):
    with mock.patch.object(json_rows, "BLOCK_CHARACTERS", block):
        for text in (json.dumps(rows, indent=indent), "\n".join(json.dumps(row, indent=indent) for row in rows)):
            assert [row for _, row in json_rows.json_rows(io.StringIO(text), "")] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n', "a.json, line 4: not JSON: expected ']', and found the end"),
        ("a.json", b'[{"text": "a"}, 5]', r"a.json, line 1 \(item 2\): a row must be a JSON object"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv, line 4: the row has 3 cells, and the header 2"),
        ("a.csv", b"prompt,completion\na\n", "a.csv, line 2: the row has 1 cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "a.csv, line 3: not CSV"),
        ("a.csv", b"", "a.csv has no usable row: it is empty"),
        ("a.csv", b"prompt,Prompt\na,b\n", "the column 'prompt' twice"),
        ("a.csv", b"prompt,completion\ncaf\xe9,b\n", "a.csv, line 2: this is not UTF-8"),
        ("a.tsv", b'prompt\tcompletion\na\t"b\nc\td"\n', "a.tsv, line 2: a cell that opens with a quote"),
        ("a.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "cannot read .*a.gz"),
        ("a.parquet", as_parquet(ROWS)[:-9], "cannot read .*a.parquet"),
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize("block", [7, 1000])
def test_unusable_rows_are_skipped_and_counted_on_request(block, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", block)
    lines = [
        b'{"text": "a"}',
        b'{"text": "cut',
        b'{"text": "b"}',
        b'{"text": "\xe9"}',
        b'{"text": {}}',
        b'{"text": "c"}',
        b"{",
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    data = load(tmp_path / "a.jsonl", bad_rows="skip")
    assert (scored_texts(data), list(data.rows())) == ([["a</s>"], ["b</s>"], ["c</s>"]], [0, 2, 5])
    assert f"4 dropped (unusable, such as {tmp_path}/a.jsonl, line 2: not JSON" in data.summary()


def test_a_folder_and_a_pattern_give_their_files_in_natural_order_and_never_mix_splits(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for number, row in zip((2, 9, 10), sums(3), strict=True):
        write_rows(folder / f"train-{number}.jsonl", [row])
    (folder / "README.md").write_text("notes")
    (folder / "._train-1.jsonl").write_bytes(b"\0")
    expected = [["It is 0.</s>"], ["It is 2.</s>"], ["It is 4.</s>"]]
    assert scored_texts(load(folder)) == scored_texts(load(tmp_path / "**" / "train-*")) == expected
    write_rows(folder / "test.jsonl", sums(1))
    with pytest.raises(UserError, match=r"holds both train-2\.jsonl and test\.jsonl"):
        load(folder)
    with pytest.raises(UserError, match="no file matches"):
        load(folder / "*.csv")


def test_a_split_is_loaded_through_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "repository").mkdir()
    splits = {"train": sums(3), "test": sums(5)[3:]}
    for name, rows in splits.items():
        write_rows(folder / f"{name}.jsonl", rows)
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path / "saved"
    )
    for source in (
        f"{folder}:test",
        f"{folder}:default:test[:2]",
        f"{tmp_path}/saved:test",
        tmp_path / "saved" / "test",
    ):
        assert scored_texts(load(source)) == [["It is 6.</s>"], ["It is 8.</s>"]]
    write_rows(folder / "test.jsonl", [{"prompt": "When?", "completion": "2007-01-10"}])
    assert scored_texts(load(f"{folder}:test")) == [["2007-01-10</s>"]]
    with pytest.raises(UserError, match="cannot be loaded as a dataset: Unknown split"):
        load(f"{folder}:dev")


def test_chats_that_datasets_wrote_are_read_as_chats(tmp_path):
    import datasets

    chat = [
        {"role": "user", "content": "it's } {"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    rows = [{"prompt": chat, "completion": chat[1]}]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    features = datasets.Features({"prompt": datasets.List(datasets.Json()), "completion": datasets.Json()})
    datasets.Dataset.from_list(rows, features=features).to_parquet(tmp_path / "rows.parquet")
    paths = [write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet", tmp_path / "rows.csv"]
    assert len({load(path).fingerprint() for path in paths}) == 1
