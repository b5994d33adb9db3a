#!/usr/bin/env bash
# Builds an sdist and a wheel from it, and runs that wheel's kernels outside the checkout.
# KEEP_KERNELS=1 leaves them in the checkout, so that CI compiles only once.
source "$(dirname "$0")/common.sh"

make_scratch
python -m build --no-isolation --outdir "$scratch/dist" >"$scratch/log" 2>&1 || {
    cat "$scratch/log"
    exit 1
}
python -m pip install --quiet --no-deps --target "$scratch/site" "$scratch"/dist/*.whl
if [ -n "${KEEP_KERNELS:-}" ]; then cp "$scratch"/site/bconv/_cpu*.so bconv; fi
cd "$scratch"
PYTHONPATH=$scratch/site run_kernels "$scratch/site"
echo "The wheel built from the sdist runs."
