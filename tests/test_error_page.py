"""The messages that docs/errors.md quotes are still those of the source."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def quoted_messages():
    """Return the first cell of each row in the page's tables of messages."""
    page = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| message \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [row.split("|")[1].strip().strip("`") for table in tables for row in table.splitlines()]


def source_texts():
    """Yield each string literal of the package, with `{}` for an f-string's fields, and each line of its scripts."""
    for path in (ROOT / "megalign").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
    for path in (ROOT / "megalign").rglob("*.sh"):
        yield from path.read_text(encoding="utf-8").splitlines()


def is_in(texts, message):
    """Return whether one of the texts contains the message, in which `...` matches anything."""
    pattern = re.compile(".*".join(re.escape(part.strip()) for part in message.split("...") if part), re.DOTALL)
    return any(map(pattern.search, texts))


def test_every_quoted_message_is_in_the_source():
    texts, messages = list(source_texts()), quoted_messages()
    assert "Megatron-Bridge is not installed" in messages
    assert [message for message in messages if not is_in(texts, message)] == []
    assert not is_in(texts, "unknown key ...; the closest known one is ...")
