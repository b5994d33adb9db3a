#!/usr/bin/env bash
# Installs the last commit as users do, from a git URL and then from a wheel, and runs it outside
# the checkout: check-install.sh PYTHON [FOLDER]
# The environment sees PYTHON's packages, so a torch there is reused. FOLDER keeps it for next time.
source "$(dirname "$0")/common.sh"

python=$1
need "$python" "name a Python 3.10 or later, as in make check-install PYTHON=python3.13"
make_scratch "${2:-}"
"$python" -m venv --system-site-packages "$scratch/venv"
export PATH=$scratch/venv/bin:$PATH
unset PYTHONPATH

work=$(mktemp -d "$scratch/run-XXXX")
git clone --quiet . "$work/clone"
cd "$work"
if command -v ccache >/dev/null; then
    # pip builds in a new folder each time. With relative paths, the kernels still compile only once.
    export CXX="ccache ${CXX:-c++}" CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work
fi

# install_and_train NAME REQUIREMENT
install_and_train() {
    pip uninstall --quiet --quiet --yes bconv-torch
    pip install --quiet --no-compile "$2"
    run_kernels "$scratch/venv"
    bconv doctor --only checks >"doctor-$1.txt"
    bconv train --game maze --steps 512 --envs 8 --rollout 32 --out "runs/$1"
}

# The pip that comes with Python 3.10 refuses a URL without a host.
install_and_train git "bconv-torch[lab,notebook] @ git+file://localhost$work/clone"
pip wheel --quiet --no-deps --wheel-dir dist ./clone
install_and_train wheel "$(echo dist/*.whl)[lab,notebook]"

bconv study maze --quick --levels 8 --probe-mazes 40 --out runs/study
pip install --quiet --no-compile nbclient
cp clone/docs/tutorials/*.ipynb .
jupyter execute --inplace ./*.ipynb
echo "Commit $(git -C clone rev-parse --short HEAD) installs and runs on $(python --version)."
