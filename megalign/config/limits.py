"""Refuse a count that is too large to be meant, before it takes memory or overflows.

Only the settings that a user gives are checked, so that a stored run opens whatever its values are.
"""

from fnmatch import fnmatchcase
from typing import Any

from megalign.errors import UserError
from megalign.settings import MAX_GROUP_SIZE

LIMITS = {
    "train.epochs": 10**6,
    "*.epochs": 10**4,
    "*.minibatches": 10**6,
    "rollout.*samples": MAX_GROUP_SIZE,
    "rollout.*max_new_tokens": 2**24,
    "*parallel.*": 2**16,
    "lora.rank": 2**16,
    "data.max_image_tokens": 2**24,
}
"""The largest value of each key, by `fnmatch` pattern. The first pattern that matches applies."""
MAX_INTEGER = 2**63 - 1
"""The limit on every other integer, since NumPy and PyTorch hold them in 64 bits."""
UNLIMITED_KEYS = ("seed", "data.prompts", "data.template_kwargs")


def check_limits(value: Any, key: str = "") -> None:
    """Raise a `UserError` if a number is past its limit. `value` is the settings under the dotted `key`."""
    if key in UNLIMITED_KEYS:
        return
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            check_limits(each, f"{key}.{name}" if key else str(name))
    elif isinstance(value, int | float):
        default = MAX_INTEGER if isinstance(value, int) else value
        limit = next((limit for pattern, limit in LIMITS.items() if fnmatchcase(key, pattern)), default)
        if value > limit:
            raise UserError(f"{key}={value}: it may be at most {limit:,}")
