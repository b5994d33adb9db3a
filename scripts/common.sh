# The functions that the check-*.sh scripts share. Sourcing it moves to the repository's root.
set -euo pipefail
cd "$(dirname "$0")/.."

# need PROGRAM HOW-TO-GET-IT
need() {
    command -v "$1" >/dev/null || {
        echo "This check needs $1: $2" >&2
        exit 1
    }
}

# make_scratch [FOLDER] sets $scratch to that folder, or to a temporary one that is removed at exit.
make_scratch() {
    if [[ -n ${1:-} ]]; then
        mkdir -p "$1"
        scratch=$(cd "$1" && pwd)
    else
        scratch=$(mktemp -d)
        trap 'rm -rf "$scratch"' EXIT
    fi
}

# run_kernels FOLDER runs the shipped agent on the CPU kernels, which must come from that folder.
run_kernels() {
    BCONV_BACKEND=cpu python - "$1" <<'PYTHON'
import sys
from pathlib import Path

import torch

import bconv
from bconv import _cpu

assert Path(sys.argv[1]).resolve() in Path(_cpu.__file__).resolve().parents, _cpu.__file__
logits, values = bconv.load("maze")(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))
assert logits.isfinite().all()
PYTHON
}

# build_copy NAME builds under build/NAME with $CXX and $CXXFLAGS, and sets $copy to the packages.
build_copy() {
    copy=$PWD/build/$1/lib
    python setup.py -q build --build-temp "build/$1/objects" --build-lib "$copy"
    compgen -G "$copy/bconv/_cpu*.so" >/dev/null
}

# foreign_python PLATFORM fetches conda-forge's Python of this version, and sets $prefix to it.
foreign_python() {
    need micromamba "see https://mamba.readthedocs.io"
    version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
    prefix=$PWD/build/python-$version-$1
    test -d "$prefix/include/python$version" ||
        micromamba create -q -y -p "$prefix" --platform "$1" -c conda-forge "python=$version"
}

# test_copy PYTHON... runs the tests that $TESTS names on the copy's kernels.
test_copy() {
    PYTHONPATH=$copy${PYTHONPATH:+:$PYTHONPATH} "$@" scripts/run_tests.py "$copy" ${TESTS:-}
}
