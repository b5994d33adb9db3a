"""Places a pass's temporaries in one allocation, where those never alive at once share memory."""

from collections.abc import Collection, Sequence

from torch import UntypedStorage

from .launch import Launch, cdiv

# As torch's own allocations on a GPU are.
ALIGNMENT = 512


def storages_of(launch: Launch) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in launch.tensors]


def plan_workspace(
    launches: Sequence[Launch], external: Collection[UntypedStorage], persistent: bool = False
) -> tuple[dict[UntypedStorage, int], int]:
    """The offset of each storage that is not among `external`, and the bytes that all need.

    One lives from the first launch that names it to the last, or for ever if `persistent`.
    """
    lifetimes: dict[UntypedStorage, tuple[int, int]] = {}
    for number, launch in enumerate(launches):
        for storage in storages_of(launch):
            if storage not in external:
                first = lifetimes.get(storage, (number,))[0]
                lifetimes[storage] = first, len(launches) if persistent else number

    spans: dict[UntypedStorage, tuple[int, int]] = {}
    for storage in sorted(lifetimes, key=UntypedStorage.nbytes, reverse=True):
        first, last = lifetimes[storage]
        start, size = 0, cdiv(storage.nbytes(), ALIGNMENT) * ALIGNMENT
        overlapping = (s for s in spans if lifetimes[s][0] <= last and first <= lifetimes[s][1])
        for begin, end in sorted(spans[s] for s in overlapping):
            if begin < start + size:
                start = max(start, end)
        spans[storage] = start, start + size
    offsets = {storage: start for storage, (start, _) in spans.items()}
    return offsets, max((end for _, end in spans.values()), default=0)
