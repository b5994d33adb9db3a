"""The JSON header, and the results that earlier releases printed without a "format"."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bconv.benchmark.results import Results
from bconv.evaluate import Evaluation
from bconv.json_format import JsonFormat

# Never remake these: each was written by the release in its name.
STORED = Path(__file__).parent / "stored-json"
CACHE = JsonFormat("test-cache", 3, "a cache", oldest_version=3)


def test_the_header_comes_first_and_any_text_survives(tmp_path):
    contents = {"name": "γ \udcff"}
    CACHE.save(tmp_path / "file", contents)
    stored = CACHE.load(tmp_path / "file", dict)
    assert list(stored.items()) == [("format", "test-cache"), ("version", 3), *contents.items()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "test-cache", "version": 2, "a": 1}', "version 2, .* version 3$"),
        ('{"format": "test-cache", "version": 4, "a": 1}', "upgrade bconv"),
        ('{"format": "other", "version": 3, "a": 1}', "its format is 'other'"),
        ('{"version": 3, "a": 1}', "'format'"),
        ('{"format": "test-cache", "version": 3}', "KeyError: 'a'"),
        ("[]", "TypeError"),
        ("", "JSONDecodeError"),
        pytest.param("[" * 100_000, "Error", id="deep"),
    ],
)
def test_anything_else_is_a_value_error_that_names_the_file(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=f"file does not hold a cache: .*{cause}"):
        CACHE.load(tmp_path / "file", lambda stored: stored["a"])


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
@pytest.mark.parametrize(("kind", "name"), [(Results, "bench"), (Evaluation, "evaluation")])
def test_results_of_earlier_releases_open_whole(tmp_path, kind, name, release):
    path = STORED / f"{name}-{release}.json"
    loaded = kind.load(path)
    expected = json.loads(path.read_bytes()) | {"format": f"bconv-{name}"}
    if kind is Evaluation:
        assert loaded.engine == (None if release == "0.2.0" else "procgen")
    assert json.loads(loaded.to_json()) == expected
    (tmp_path / "again").write_bytes(loaded.to_json().encode())
    assert kind.load(tmp_path / "again") == loaded
    with pytest.raises(ValueError, match="does not hold"):
        (Results if kind is Evaluation else Evaluation).load(path)


def test_it_imports_no_other_package():
    code = "import sys, bconv.json_format; assert not {'torch', 'msgspec'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
