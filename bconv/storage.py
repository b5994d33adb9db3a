"""Writes files atomically, and stores tensors in versioned safetensors files, which run no code.

Torch is imported only where tensors are at hand, so that commands that read JSON start quickly.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

FilePath = str | os.PathLike[str]
_DATA_KEY, _HEADER_KEY = "data_crc32", "header_crc32"


def cache_folder() -> Path:
    """The folder for files that can be computed again. It may not exist yet."""
    return Path(
        os.environ.get("BCONV_CACHE_DIR")
        or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bconv"
    )


def write_atomically(path: FilePath, content: bytes) -> None:
    """Replaces the file in one step, so that a crash or a full disk leaves the old one."""
    partial = Path(f"{os.fspath(path)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is not None:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class FileFormat:
    """A kind of safetensors file. Each file names its kind and version, and has two checksums.

    `data_crc32` covers the tensors' bytes. `header_crc32` covers their names, shapes and dtypes,
    and all other metadata. Either one demands the other, so a damaged key cannot hide a checksum.
    Files of release 0.2.0 have only `crc32`, which covers the tensors' bytes.
    """

    name: str
    version: int
    noun: str  # what errors call such a file
    needs_checksum: bool = False

    def save(
        self, path: FilePath, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
    ) -> None:
        """Writes the file. A failed save leaves an older one whole."""
        import safetensors.torch

        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        header = {**metadata, "format": self.name, "version": str(self.version)}
        write_atomically(path, safetensors.torch.save(plain, _with_checksums(plain, header)))

    def load(self, path: FilePath) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors, on the CPU, and the metadata, whose "version" may be an earlier one."""
        import safetensors

        file = Path(path)
        if not file.is_file():
            raise FileNotFoundError(f"there is no {self.noun} at {file}")
        try:
            with safetensors.safe_open(file, "pt") as stored:
                metadata = stored.metadata() or {}
                # Copies, since the tensors would otherwise follow later changes to the file.
                tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{file} is cut off or damaged, or is not a safetensors file: {error}"
            ) from error
        self._check(file, tensors, metadata)
        return tensors, metadata

    def _check(
        self, file: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
    ) -> None:
        damaged = ValueError(f"{file} is damaged: its contents do not match their checksum")
        # First, since the damage may be in the format's name or version.
        covered = _DATA_KEY in metadata or _HEADER_KEY in metadata
        if covered and metadata != _with_checksums(tensors, metadata):
            raise damaged
        if metadata.get("format") != self.name:
            raise ValueError(f"{file} is a safetensors file, but not a bconv {self.noun}")
        if metadata.get("version", "") not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{file} has format version {metadata.get('version')}, and this release reads "
                f"up to version {self.version}; upgrade bconv"
            )
        older = "crc32" in metadata or (self.needs_checksum and not covered)
        if older and metadata.get("crc32") != _data_checksum(tensors):
            raise damaged


def _with_checksums(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    entries = {key: value for key, value in metadata.items() if key != _HEADER_KEY}
    entries[_DATA_KEY] = _data_checksum(tensors)
    layouts = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    header = json.dumps([entries, layouts], sort_keys=True).encode()
    return entries | {_HEADER_KEY: f"{zlib.crc32(header):08x}"}


def _data_checksum(tensors: Mapping[str, Tensor]) -> str:
    """The CRC-32 of the tensors' bytes, in the order of their names."""
    import torch

    value = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            flat = tensors[name].as_strided([tensors[name].numel()], [1])
            value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
