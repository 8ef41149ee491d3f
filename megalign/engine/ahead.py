"""Keep the packing of groups that a call is going to bring, so that it can be made early, and once for all passes."""

from collections import deque
from collections.abc import Callable, Sequence

from megalign.data.sample import Group

KEPT = 2
"""This step and the next."""


class Ahead[T]:
    """Groups are told apart by the identity of their arrays, which `Sample.with_values` keeps."""

    def __init__(self, pack: Callable[[Sequence[Group]], T]) -> None:
        self.pack = pack
        self.expected = deque[tuple[object, Sequence[Group], T]](maxlen=KEPT)

    def expect(self, groups: Sequence[Group]) -> None:
        """Any thread may call it."""
        # The entry holds the groups, so that no other array can take the identity of one of theirs.
        self.expected.append((_key(groups), groups, self.pack(groups)))

    def __call__(self, groups: Sequence[Group]) -> T:
        key = _key(groups)
        return next((packed for known, _, packed in self.expected.copy() if known == key), None) or self.pack(groups)


def _key(groups: Sequence[Group]) -> object:
    return [(number, id(sample.tokens), id(sample.mask)) for number, group in enumerate(groups) for sample in group]
