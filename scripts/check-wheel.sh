#!/usr/bin/env bash
# Installs bconv where there is no compiler: as a wheel that auditwheel has passed, and from source.
source "$(dirname "$0")/common.sh"

need auditwheel "pip install auditwheel patchelf"
make_scratch
python=$(command -v python)
without_compiler() { (cd "$scratch" && env -u CXX PATH=/nonexistent "$@"); }

python setup.py -q sdist --dist-dir "$scratch"
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$scratch/built" .
auditwheel repair --wheel-dir "$scratch" "$scratch"/built/*.whl

install=("$python" -m pip install --quiet --no-deps --no-compile --no-cache-dir --target)
without_compiler "${install[@]}" wheel "$scratch"/*manylinux*.whl
without_compiler "${install[@]}" source "$scratch"/*.tar.gz
if compgen -G "$scratch/wheel/*.libs/*"; then
    echo "The wheel must need no library but the system's." >&2
    exit 1
fi

cat >"$scratch/run.py" <<'PYTHON'
import sys
import warnings

import torch

import bconv

folder = sys.argv[1]
assert f"/{folder}/bconv/" in bconv.__file__, bconv.__file__
# An editable install would lend its extension to a package that has none.
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in each.__module__]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for channels in (16, 32):
        layer, x = bconv.BConv2D(channels, channels, 7), torch.randn(8, channels, 16, 16)
        layer(x).sum().backward()
        bconv.decompose(layer, torch.randn(2, channels))
messages = [str(warning.message) for warning in caught]
assert ("bconv._cpu" in sys.modules) == (folder == "wheel")
assert len(messages) == (folder == "source"), messages
print(f"The install from the {folder} runs.", *messages)
PYTHON
for folder in wheel source; do
    without_compiler PYTHONPATH=$folder "$python" run.py $folder
done
