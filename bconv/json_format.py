"""Reads and writes versioned JSON files. It does not import torch."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bconv.storage import FilePath, write_atomically

T = TypeVar("T")


@dataclass(frozen=True)
class JsonFormat:
    """A kind of JSON file: an object whose keys "format" and "version" precede its contents.

    For example:

        WALK = JsonFormat("bconv-walk", 1, "a walk")
        WALK.save(path, {"metres": 2000})
        metres = WALK.load(path, lambda stored: stored["metres"])
    """

    name: str
    version: int
    noun: str  # what errors call the contents
    oldest_version: int = 1  # only a cache may raise this, since it can be computed again
    needs_name: bool = True  # False where earlier releases wrote no "format"

    def dumps(self, contents: Mapping[str, Any], **options: Any) -> str:
        """The file's text. `options` go to `json.dumps`."""
        header = {"format": self.name, "version": self.version}
        return json.dumps({**header, **contents}, ensure_ascii=False, **options)

    def save(self, path: FilePath, contents: Mapping[str, Any], **options: Any) -> None:
        """Writes the file. A failed save leaves an older one whole."""
        text = f"{self.dumps(contents, **options)}\n"
        # A file name that the locale could not decode becomes JSON's own escapes.
        write_atomically(path, text.encode(errors="backslashreplace"))

    def load(self, path: FilePath, parse: Callable[[dict[str, Any]], T]) -> T:
        """Checks the header, and returns what `parse` makes of the whole stored object.

        Its "version" may be an earlier one. Whatever is wrong with the contents, here or in
        `parse`, becomes a ValueError that names the file.
        """
        content = Path(path).read_bytes()
        try:
            stored = json.loads(content)
            self._check_header(stored)
            return parse(stored)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{path} does not hold {self.noun}: {cause}") from error

    def _check_header(self, stored: dict[str, Any]) -> None:
        name = stored["format"] if self.needs_name else stored.get("format", self.name)
        if name != self.name:
            raise ValueError(f"its format is {name!r}, not {self.name!r}")
        version = stored["version"]
        if version not in range(self.oldest_version, self.version + 1):
            newer = isinstance(version, int) and version > self.version
            raise ValueError(
                f"it has version {version!r}, and this release reads {self.name} up to version "
                f"{self.version}{'; upgrade bconv' if newer else ''}"
            )
