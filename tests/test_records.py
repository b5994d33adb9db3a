import json
from dataclasses import dataclass

import pytest

from bconv.records import Record


@dataclass(frozen=True)
class Walk(Record):
    FORMAT = "test-walk"
    NOUN = "a walk"
    VERSION = 3

    metres: int

    @classmethod
    def migrate(cls, stored, version):
        if version == 1:
            return {"kilometres": stored["length"]}
        return {"metres": 1000 * stored["kilometres"]}


def stored(tmp_path, version, **fields):
    path = tmp_path / "walk.json"
    path.write_text(json.dumps({"format": "test-walk", "version": version, **fields}))
    return path


@pytest.mark.parametrize(
    ("version", "fields"), [(1, {"length": 2}), (2, {"kilometres": 2}), (3, {"metres": 2000})]
)
def test_older_versions_pass_through_each_later_migration(tmp_path, version, fields):
    assert Walk.load(stored(tmp_path, version, **fields)) == Walk(2000)


@pytest.mark.parametrize("version", [0, 4, "3", None])
def test_other_versions_are_refused(tmp_path, version):
    with pytest.raises(ValueError, match="reads test-walk up to version 3"):
        Walk.load(stored(tmp_path, version, metres=2000))


def test_migrated_fields_are_checked_too(tmp_path):
    with pytest.raises(ValueError, match="does not hold a walk"):
        Walk.load(stored(tmp_path, 1, length="far"))
