"""Read and write LMFlow's JSON files, which list inputs with their outputs."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megalign.data.location import SURROGATE
from megalign.errors import UserError, error_reason
from megalign.rewards.scoring import MAX_SCORE_MAGNITUDE

type Digests = tuple[str, ...]
"""The hashes of a prompt's images."""


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class ScoredOutput(_Fields):
    score: float = Field(gt=-MAX_SCORE_MAGNITUDE, lt=MAX_SCORE_MAGNITUDE)
    text: str


class SampledOutput(_Fields):
    text: str
    tokens: list[int] = Field(min_length=1)
    finish: Literal["stop", "length"]


class _ListedImage(_Fields):
    blake2b: str
    """The hash of the image's file, which tells apart prompts that have the same words."""


class _Instance[T](_Fields):
    input: str
    images: list[_ListedImage] | None = None
    output: list[T]


class _File[T](_Fields):
    instances: list[_Instance[T]]


def read_instances(path: Path, output_type: Any) -> list[tuple[str, Digests | None, list[Any]]]:
    """Return each input of a file with any images that it lists, and its outputs, validated as `output_type`."""
    try:
        stored = json.loads(path.read_bytes().rstrip(b"\x1a"), strict=False)
        if SURROGATE.search(json.dumps(stored, ensure_ascii=False)):
            raise UserError(f"{path} holds half of a surrogate pair, such as \\ud83d on its own")
        return [
            (each.input, None if each.images is None else tuple(image.blake2b for image in each.images), each.output)
            for each in _File[output_type].model_validate(stored).instances
        ]
    except FileNotFoundError:
        raise UserError(f"{path} does not exist, and the stage that would write it is turned off") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error_reason(error)}") from error


def dump_instances(file_type: str, instances: list[dict[str, Any]]) -> bytes:
    """Return the contents of an LMFlow file, with one instance on each line."""
    lines = ",\n".join(json.dumps(instance, ensure_ascii=False) for instance in instances)
    return f'{{"type": "{file_type}", "instances": [\n{lines}\n]}}\n'.encode()
