"""Telling whether anyone seeded ``random``, which keeps no record of it. Imports no torch.

A Mersenne Twister that was just seeded still shows its key: a few words if a program chose it, and
624 if the system did. Once it has been drawn from, it counts as unseeded only if it follows from a
state that we saw with a long key. The package imports this module, to see the first such state.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import random
import struct

Words = tuple[int, ...]

_SIZE = 624
KEY_BITS = 32 * _SIZE
_MASK = 0xFFFFFFFF
_LOOKAHEAD = 512  # in refills of the state, which is some 160,000 calls of random()

_at_import: Words = random.getstate()[1]
_unseeded: collections.deque[Words] = collections.deque(maxlen=4)
# The first words of states already found unseeded. Such a state may recur after its ancestor has been forgotten.
_judged: collections.deque[Words] = collections.deque(maxlen=64)


def derive(text: str, bits: int) -> int:
    """Derive a seed from a text. The seed has exactly ``bits`` bits, like a seed from the system."""
    digest = hashlib.shake_256(text.encode(errors="backslashreplace")).digest(bits // 8 + 1)
    return int.from_bytes(digest, "big") & ((1 << bits) - 1) | 1 << (bits - 1)


def words_for(text: str) -> Words:
    """Derive a whole generator state from a text."""
    return struct.unpack(f"<{_SIZE}I", derive(text, KEY_BITS).to_bytes(KEY_BITS // 8, "little"))


def _spread(word: int) -> int:
    return word ^ (word >> 30)


@functools.cache
def _blank() -> list[int]:
    """Return the state into which every key is mixed."""
    words = [19650218]
    for index in range(1, _SIZE):
        words.append((1812433253 * _spread(words[-1]) + index) & _MASK)
    return words


def _is_just_seeded(words: Words) -> bool:
    return words[0] == 0x80000000 and words[_SIZE] == _SIZE


@functools.lru_cache(maxsize=8)
def _has_long_key(words: Words) -> bool:
    """Whether a fresh state was seeded with a long key. Seeding is reversed, as a short key shows by repeating."""
    mixed = {i: ((words[i] + i) ^ (_spread(words[i - 1]) * 1566083941)) & _MASK for i in range(3, _SIZE)}
    key = [(mixed[i] - (_blank()[i] ^ (_spread(mixed[i - 1]) * 1664525))) & _MASK for i in range(4, _SIZE)]
    return len(set(key)) > _SIZE // 2


@functools.lru_cache(maxsize=8)
def _successors(words: Words) -> set[Words]:
    """Return the first words of each state that drawing leads to."""
    twister, found = random.Random(0), set()
    twister.setstate((twister.VERSION, words, None))
    for _ in range(_LOOKAHEAD):
        twister.getrandbits(32 * _SIZE)
        found.add(twister.getstate()[1][:4])
    return found


def note_unseeded(words: Words) -> None:
    _unseeded.append(words)


def _follows_from_entropy(words: Words) -> bool:
    if _is_just_seeded(words):
        if words not in _unseeded and _has_long_key(words):
            note_unseeded(words)
        return words in _unseeded
    first = [_at_import] if _is_just_seeded(_at_import) and _has_long_key(_at_import) else []
    return any(words[:4] in _successors(origin) for origin in [*first, *reversed(_unseeded)])


def is_unseeded(words: Words) -> bool:
    """Whether a state, as in ``random.getstate()[1]``, is known to come from entropy or from ``derive``."""
    if words[:4] in _judged:
        _judged.remove(words[:4])
    elif not _follows_from_entropy(words):
        return False
    _judged.append(words[:4])
    return True
