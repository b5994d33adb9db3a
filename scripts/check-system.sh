#!/usr/bin/env bash
# Names the command that installs whatever `make` needs and this machine lacks.
set -u
python=$1
missing=()

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "bconv needs Python 3.10 or later. Install it, then run: make PYTHON=/path/to/python" >&2
    exit 1
fi
holds() { "$python" -c "import ctypes, os, sys, sysconfig; $1" 2>/dev/null; }

${CXX:-c++} --version >/dev/null 2>&1 || missing+=(g++)  # unquoted, for CXX="ccache g++"
holds 'import ensurepip' || missing+=(python3-venv)
holds 'os.stat(sysconfig.get_path("include") + "/Python.h")' || missing+=(python3-dev)
# The same choice between ProcGen and envpool as in pyproject.toml.
if [[ $(uname -sm) == "Linux x86_64" ]] && holds 'assert sys.version_info < (3, 14)'; then
    holds 'ctypes.CDLL("libGL.so.1")' || missing+=(libgl1)
    holds 'ctypes.CDLL("libglib-2.0.so.0")' || missing+=(libglib2.0-0)
elif [[ $(uname -s) == Linux ]] && holds 'assert sys.version_info[:2] == (3, 11)'; then
    # envpool's last wheel for this Python brings no Qt of its own on Arm.
    holds 'ctypes.CDLL("libQt5Gui.so.5")' || missing+=(libqt5gui5)
fi

if ((${#missing[@]})); then
    echo "Some system packages are missing. On Debian or Ubuntu, run:" >&2
    echo "    sudo apt-get install ${missing[*]}" >&2
    exit 1
fi
