#!/usr/bin/env bash
# Runs the C++ kernels' tests under AddressSanitizer, on a copy of the package in build/.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$PWD/build/address
CXXFLAGS="-fsanitize=address -fno-omit-frame-pointer" \
    python setup.py -q build --build-temp "$copy/objects" --build-lib "$copy/lib"

cd "$copy/lib"
export ASAN_OPTIONS=detect_leaks=0
# The sanitizer must find libstdc++ already loaded, or a C++ exception aborts the process.
export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
python - "$OLDPWD" <<'PYTHON'
import sys

import pytest
import torch  # before the extension, which shares its OpenMP runtime

from bconv import _cpu

assert "build/address" in _cpu.__file__, _cpu.__file__
files = ["conv", "conv_range", "cpu_grouped", "cpu_schedules", "gates", "linear", "pool_and_stem"]
tests = [f"{sys.argv[1]}/tests/ops/test_{name}.py" for name in files]
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-m", "not triton", "-k", "not reference", *tests]))
PYTHON
