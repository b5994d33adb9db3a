PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP := .venv/bin/python -m pip install --constraint constraints.txt
NATIVE := $(wildcard csrc/*.* csrc/vector/*)
CHECKS := $(addprefix check-,package wheel address old-cpu clang arm macos)

.PHONY: demo test lint docs bench gpu-check check-browser check-install $(CHECKS)

demo: .venv/built
	.venv/bin/bconv bench --seconds 5
	.venv/bin/bconv train --game maze --steps 20480 --envs 64 --rollout 32 \
		--out runs/demo-$$(date +%Y%m%d-%H%M%S)
	.venv/bin/bconv study maze --quick

# There are two runs, since a process has Triton either interpret or compile its kernels. The wait
# policy keeps one worker's idle OpenMP threads from spinning on the other's core.
test: .venv/built
	OMP_WAIT_POLICY=passive .venv/bin/pytest -q -n 2 --ignore tests/kernels/compile
	TRITON_INTERPRET=0 .venv/bin/pytest -q -n 2 tests/kernels/compile

lint: .venv/built
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# Writes the site to build/docs. A broken link fails it.
docs: .venv/built
	.venv/bin/python -m scripts.build_docs

bench: .venv/built
	.venv/bin/pytest bench --benchmark-min-rounds 3 --benchmark-columns median,iqr,rounds \
		--benchmark-autosave

# Installs and builds nothing. Takes STAGES="blocks ppo-tf32", OUT=folder, MINUTES=15 and REHEARSE=1.
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m bench.gpu_check \
		$(STAGES) $(if $(OUT),--out "$(OUT)") $(if $(MINUTES),--minutes "$(MINUTES)") \
		$(if $(REHEARSE),--rehearse)

$(CHECKS): .venv/built
	bash scripts/$@.sh

# Needs no .venv. Takes PYTHON=python3.13, and OUT=folder to keep the environment and the results.
check-install:
	bash scripts/$@.sh "$(PYTHON)" "$(OUT)"

# Clicks on the maze widget in JupyterLab. Needs chromium on PATH.
check-browser: .venv/built
	$(PIP) jupyterlab playwright
	.venv/bin/pytest -q -s tests/notebook/check_browser.py

.venv/ready: constraints.txt
	@bash scripts/check-system.sh $(PYTHON)
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) setuptools nanobind ninja
	touch $@

.venv/built: .venv/ready pyproject.toml setup.py $(NATIVE)
	$(PIP) --no-build-isolation --editable '.[lab,notebook,docs,dev]'
	touch $@
