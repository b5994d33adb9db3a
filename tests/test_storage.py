import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from bconv.agents.checkpoint import FORMAT as CHECKPOINT
from bconv.storage import FileFormat

FORMAT = FileFormat("test", version=1, noun="test")
# With one changed bit, the empty tensor could take another shape, and a name keep its order.
TENSORS = {"a": torch.arange(2.0), "n": torch.zeros(0, 2), "z": torch.ones(1, 2, dtype=torch.int8)}
STORED = Path(__file__).parent / "train"


def contents(path):
    tensors, metadata = FORMAT.load(path)
    return {name: (t.dtype, t.shape, t.tolist()) for name, t in tensors.items()}, metadata


def test_every_flipped_bit_is_refused_or_harmless(tmp_path):
    path = tmp_path / "file"
    FORMAT.save(path, TENSORS, {"unit": "0.25", "layer": json.dumps({"padding": 1})})
    whole, expected = path.read_bytes(), contents(path)
    assert expected[1]["unit"] == "0.25"
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(whole):
            for bit in range(8):
                file.seek(0)
                file.write(whole[:place] + bytes([byte ^ 1 << bit]) + whole[place + 1 :])
                try:
                    assert contents(path) == expected
                except ValueError as error:
                    assert "damaged" in str(error), (place, bit)


def test_a_changed_dtype_of_the_same_size_is_refused(tmp_path):
    FORMAT.save(path := tmp_path / "file", TENSORS, {})
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"'))
    with pytest.raises(ValueError, match="damaged"):
        FORMAT.load(path)


def test_a_later_version_is_not_called_damaged(tmp_path):
    FileFormat("test", version=2, noun="test").save(tmp_path / "file", TENSORS, {})
    with pytest.raises(ValueError, match="upgrade bconv"):
        FORMAT.load(tmp_path / "file")


@pytest.mark.parametrize("run", ["sweep-v1/plunder/relu/seed0", "run-v2"])
def test_stored_files_open_and_their_tensors_are_checked(tmp_path, run):
    path = Path(shutil.copy(STORED / run / "checkpoint.safetensors", tmp_path))
    assert CHECKPOINT.load(path)[0]["logits_fc.weight"].shape == (15, 1)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match="damaged"):
        CHECKPOINT.load(path)


def test_a_format_may_insist_on_a_checksum(tmp_path):
    save_file(TENSORS, tmp_path / "file", {"format": "test", "version": "1"})
    assert set(FORMAT.load(tmp_path / "file")[0]) == set(TENSORS)
    with pytest.raises(ValueError, match="damaged"):
        FileFormat("test", 1, "test", needs_checksum=True).load(tmp_path / "file")
