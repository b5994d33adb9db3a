"""Results that say by which protocol they were measured."""

from typing import Any

from bconv.records import Record


class ProtocolRecord(Record):
    """A base for records with a field `protocol`, which version 1 lacked. See `PROTOCOL`."""

    VERSION = 2

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        return stored | {"protocol": 1}
