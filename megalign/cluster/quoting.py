"""Keep any text one word, and only text, to bash and to the reader of `#SBATCH` lines."""

import os
import re

PLAIN = re.compile(r"[\w@%+=:./-]+", re.ASCII)


def for_bash(value: object) -> str:
    """Unlike `shlex.quote`, it stays on one line, and leaves shellcheck nothing to take for a mistake."""
    text = str(value)
    if PLAIN.fullmatch(text):
        return text
    if text.isascii() and text.isprintable() and not set(text) & set("'\\$`~"):
        return f"'{text}'"
    return f"$'{''.join(map(_escaped, text))}'"


def _escaped(character: str) -> str:
    if character in "'\\":
        return f"\\{character}"
    return character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def for_sbatch(option: str) -> str:
    """`sbatch` expands nothing, but reads quotes, backslashes and `#`."""
    name, equals, value = option.partition("=")
    if not equals or PLAIN.fullmatch(value):
        return option
    return name + '="' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
