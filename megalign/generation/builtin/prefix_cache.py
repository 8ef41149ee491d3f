"""Decide which slot of the device's cache holds each token, and which slots are reused. This runs on the host."""

import itertools
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

ZERO_SLOT = 0
"""A slot that is never written. It pads keys, and is the recurrent state before the first token."""
SCRATCH_SLOT = 1
"""A slot that is never read. It takes the results of padding, and of tokens that the cache has already."""
RESERVED_SLOTS = 2

type Slots = NDArray[np.int64]


class SlotTable:
    """A table from keys to the slots of a cache, which counts each slot's users.

    A slot without users is idle, and can still be found. When no slot is free, the table evicts the least recently used
    ones if more than `max_idle` are idle, and otherwise grows. So a user always gets a slot.
    """

    def __init__(self, min_growth: int) -> None:
        self.max_idle, self._min_growth = 0, min_growth
        self._slots: dict[Hashable, int] = {}
        self._keys: list[Hashable] = [None] * RESERVED_SLOTS
        self._free: list[int] = []
        self._users = np.zeros(RESERVED_SLOTS, np.int64)
        self._last_used = np.zeros(RESERVED_SLOTS, np.int64)
        self._clock = 0

    @property
    def capacity(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable) -> int | None:
        return self._slots.get(key)

    def add(self, key: Hashable) -> int:
        """Return a slot for a key that the table does not have. The caller is its first user."""
        if not self._free:
            self._make_room()
        slot = self._slots[key] = self._free.pop()
        self._keys[slot], self._users[slot], self._last_used[slot] = key, 1, 0
        return slot

    def acquire(self, slots: Slots | int) -> None:
        self._users[slots] += 1

    def release(self, slots: Slots) -> None:
        """Stop using `slots`, and keep them for later. The last of them will be evicted first."""
        self._users[slots] -= 1
        self._clock += len(slots)
        self._last_used[slots] = self._clock - np.arange(len(slots))

    def discard(self, slot: int) -> None:
        """Stop using a slot, and free it unless it has other users or an earlier one has released it for later."""
        self._users[slot] -= 1
        if not self._users[slot] and not self._last_used[slot] and slot >= RESERVED_SLOTS:
            self._evict(slot)

    def _evict(self, slot: int) -> None:
        del self._slots[self._keys[slot]]
        self._free.append(slot)

    def _make_room(self) -> None:
        idle = RESERVED_SLOTS + np.flatnonzero(self._users[RESERVED_SLOTS:] == 0)
        if len(idle) > self.max_idle:
            # Evict a little more than the excess, so that the idle slots are not sorted again for each token.
            count = len(idle) - self.max_idle + self.max_idle // 16
            for slot in idle[self._last_used[idle].argsort()[:count]].tolist():
                self._evict(slot)
        else:
            count = max(self._min_growth, self.capacity // 4)
            self._free = list(reversed(range(self.capacity, self.capacity + count)))
            self._keys += [None] * count
            self._users, self._last_used = (np.pad(each, (0, count)) for each in (self._users, self._last_used))


class PrefixCache(SlotTable):
    """A trie of tokens, each with the slot of its keys and values. Sequences share the slots of their common prefix.

    A token is any hashable value. See `Request.cache_keys`.
    """

    def __init__(self, min_growth: int) -> None:
        super().__init__(min_growth)
        self._new_ids = itertools.count(1)
        self.prefix_ids = {ZERO_SLOT: 0}
        """For each slot, a number for the prefix that ends there. Unlike a slot, it is never used again."""

    def find_token(self, previous: int, token: Hashable) -> int | None:
        """Return the slot of `token` after the slot `previous`, which is `ZERO_SLOT` for a sequence's first token."""
        return self.find((self.prefix_ids[previous], token))

    def add_token(self, previous: int, token: Hashable) -> int:
        slot = self.add((self.prefix_ids[previous], token))
        self.prefix_ids[slot] = next(self._new_ids)
        return slot
