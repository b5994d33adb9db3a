"""Reads and edits the part of ProcGen 0.10.7's state bytes that all games share.

A state is a run of little-endian 32-bit words. The game's name and its random generators stand in
it as text of varying length, so the fields after them are found by skipping.
"""

import struct

WORD = 4
# Byte offsets from the end of the game's name.
_SEED_RANGE, _GENERATORS = 52, 68
# Byte offsets from `after_generators`.
_COMPLETED, _SEED = 8, 20


def word(state: bytes, offset: int) -> int:
    return int.from_bytes(state[offset : offset + WORD], "little")


def after_generators(state: bytes) -> int:
    """Where the two generators, of the levels and of the game, end."""
    return _after_text(state, _after_text(state, _after_text(state, 0) + _GENERATORS))


def level_seed(state: bytes) -> int:
    return word(state, after_generators(state) + _SEED)


def completed_level(state: bytes) -> bool:
    """Whether the last step completed its level, as opposed to a death or a time-out."""
    return bool(word(state, after_generators(state) + _COMPLETED))


def with_next_level(state: bytes, seed: int) -> bytes:
    """`state`, changed so that every later episode plays the level `seed`."""
    at = _after_text(state, 0) + _SEED_RANGE
    return state[:at] + struct.pack("<ii", seed, seed + 1) + state[at + 2 * WORD :]


def _after_text(state: bytes, offset: int) -> int:
    """Skips one word (a version or a generator's flag), then a length, then that much text."""
    return offset + 2 * WORD + word(state, offset + WORD)
