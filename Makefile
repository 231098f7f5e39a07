PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs images push k8s test test-ranks test-cluster test-release test-slow test-node chaos lint bench bench-scale gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Stillhouse needs Python 3.15 or newer: make PYTHON=python3.15")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

.venv/.peers: .venv/.installed
	$(BIN)/pip install -c constraints.txt -e '.[bench]'
	touch $@

demo: install
	$(BIN)/stillhouse demo $(ARGS)

docs: install
	$(BIN)/python docs/recipe.py > docs/recipe.md

# BUILDER is docker or buildah. BASE is any Debian-like image with Python 3.15 and venv.
images:
	images/build.sh

# Writes the digests to k8s/images.env, for cluster.images.
push:
	images/push.sh

k8s: install
	$(BIN)/stillhouse manifests k8s/recipe.yaml --driver $(ARGS) > k8s/driver.new && mv k8s/driver.new k8s/driver.yaml
	for job in collect train evaluate; do \
		$(BIN)/stillhouse manifests k8s/recipe.yaml --job $$job $(ARGS) > k8s/jobs/$$job.yaml || rm k8s/jobs/$$job.yaml; \
	done

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m 'not cluster and not release and not chaos and not node and not ranks and not gpu' $(ARGS)

test-ranks: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m 'ranks and not cluster' $(ARGS)

# Needs minio, etcd, kube-apiserver, kubectl, Prometheus, its Pushgateway and actionlint on PATH.
test-cluster: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m cluster $(ARGS)

# Needs chromium on PATH, and downloads five small models.
test-release: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m release $(ARGS)

# The three above and a short chaos run. They often wait, so a third worker keeps two cores busy.
test-slow: install
	CHAOS_KILLS=6 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --maxschedchunk 1 -m 'ranks or cluster or release or chaos' $(ARGS)

# Needs root, 40 GB of disk and the programs that docs/architecture.md lists.
test-node: install
	$(BIN)/python -m tests.node $(ARGS)

# Needs minio on PATH. SEED chooses the moments, the victims and the faults.
KILLS ?= 36
SEED ?= 0
chaos: install
	CHAOS_KILLS=$(KILLS) CHAOS_SEED=$(SEED) $(BIN)/pytest -q -s -m chaos $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Needs minio on PATH.
bench-scale: install
	$(BIN)/python -m benchmarks.scale $(ARGS)

# Installs nothing, so that it runs without a network: it uses .venv if there is one, and PYTHON otherwise.
gpu-check:
	PYTHONPATH=lib:jobs:$$PYTHONPATH HF_HUB_OFFLINE=1 \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
