"""A reward of 1 for the right count. It accepts any wording, so training gains nothing by learning a format."""

import re

WORDS = {"no": "0", "none": "0", "zero": "0", "one": "1", "two": "2", "three": "3", "four": "4"}


def first_number(text: str) -> str | None:
    words = (WORDS.get(word, word) for word in re.findall(r"\w+", text.lower()))
    return next((word for word in words if word.isdigit()), None)


def is_right(prompts: list, completions: list[str], rows: list[dict]) -> list[float]:
    return [
        float(first_number(text) == first_number(row["completion"]))
        for text, row in zip(completions, rows, strict=True)
    ]
