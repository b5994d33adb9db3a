"""The base class of results that save as versioned JSON."""

from typing import Any, ClassVar, TypeVar

import msgspec

from bconv.display import Displayed
from bconv.json_format import JsonFormat
from bconv.storage import FilePath

R = TypeVar("R", bound="Record")


class Record(Displayed):
    """A base for frozen dataclasses of plain values. Loading checks every field's type."""

    FORMAT: ClassVar[str]
    NOUN: ClassVar[str]  # what errors call such a file's contents
    VERSION: ClassVar[int] = 1
    NEEDS_NAME: ClassVar[bool] = True  # False where earlier releases wrote no "format"
    INDENT: ClassVar[int | None] = None

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Turns the JSON of `version` into that of the next version.

        A subclass that raises its `VERSION` overrides this. `load` calls it once for each version
        that a file is behind, and then checks the types:

            return stored | {"engine": None} if version == 1 else stored
        """
        raise ValueError(f"this release no longer reads version {version}")

    def to_json(self) -> str:
        """The text that `save` writes."""
        contents = msgspec.to_builtins(self)
        return self._json_format().dumps(contents, indent=self.INDENT, allow_nan=False)

    def save(self, path: FilePath) -> None:
        """Writes the file. A failed save leaves an older one whole."""
        contents = msgspec.to_builtins(self)
        self._json_format().save(path, contents, indent=self.INDENT, allow_nan=False)

    @classmethod
    def load(cls: type[R], path: FilePath) -> R:
        """Reads a file that this release or an earlier one wrote."""

        def parse(stored: dict[str, Any]) -> R:
            for version in range(stored["version"], cls.VERSION):
                stored = cls.migrate(stored, version)
            return msgspec.convert(stored, cls, str_keys=True)

        return cls._json_format().load(path, parse)

    @classmethod
    def _json_format(cls) -> JsonFormat:
        return JsonFormat(cls.FORMAT, cls.VERSION, cls.NOUN, needs_name=cls.NEEDS_NAME)
