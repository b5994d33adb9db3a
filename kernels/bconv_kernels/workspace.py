"""Places for a pass's temporaries in one allocation. Those never alive at once share memory."""

from collections.abc import Collection, Sequence

from torch import UntypedStorage

from .launch import Launch, cdiv

# As torch's own allocations on a GPU are.
ALIGNMENT = 512


def storages_of(launch: Launch) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in launch.tensors]


def lay_out(
    launches: Sequence[Launch], others: Collection[UntypedStorage], lasting: bool = False
) -> tuple[dict[UntypedStorage, int], int]:
    """The offset of each storage that is not among `others`, and the bytes that all need.

    One lives from the first launch that names it to the last, or for ever if `lasting`.
    """
    lives: dict[UntypedStorage, tuple[int, int]] = {}
    for number, launch in enumerate(launches):
        for storage in storages_of(launch):
            if storage not in others:
                first = lives.get(storage, (number,))[0]
                lives[storage] = first, len(launches) if lasting else number

    spans: dict[UntypedStorage, tuple[int, int]] = {}
    for storage in sorted(lives, key=UntypedStorage.nbytes, reverse=True):
        first, last = lives[storage]
        start, size = 0, cdiv(storage.nbytes(), ALIGNMENT) * ALIGNMENT
        taken = (span for s, span in spans.items() if lives[s][0] <= last and first <= lives[s][1])
        for begin, end in sorted(taken):
            if begin < start + size:
                start = max(start, end)
        spans[storage] = start, start + size
    offsets = {storage: start for storage, (start, _) in spans.items()}
    return offsets, max((end for _, end in spans.values()), default=0)
