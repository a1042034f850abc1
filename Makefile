# A target installs what it needs into .venv first.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name $(NEW_ENOUGH) && echo $$name && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet
PINS ?= constraints.txt
BUILD_INPUTS := pyproject.toml setup.py $(PINS) $(shell find workers -name '*.[ch]')
# Files run in order. By default those with few tests start last, and a long one would run alone.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SLOW_TESTS := tests/chaos tests/cli tests/manual/test_examples.py tests/scripts/templates \
	tests/gateway/text/test_call_formats.py tests/workers/kv_transfer/test_architectures.py \
	tests/workers/backends/test_fused_architectures.py tests/workers/backends/test_triton.py \
	tests/workers/models/test_peak_memory.py tests/core/models/test_stores.py tests/workers/vllm_plugins
# They share one pair of servers, whose prefill server the last of them ends.
SHORT_VLLM_TESTS := $(foreach name,arguments answers agents echo idle faults,tests_vllm/test_$(name).py)

.PHONY: up install test test-slow test-sanitizers test-models test-vllm test-vllm-short chaos soak bench lint generate pins e2e kind-up kind-down

# Serve the demo pool, or another: make up ARGS="pool.yaml --port 8080"
up: .venv/.tercet
	@exec $(BIN)/tercet up $(ARGS)

install: .venv/.tercet
	@echo "For the tercet command, run: . $(BIN)/activate"

test: .venv/.dev
	$(PYTEST) $(addprefix --ignore ,$(SLOW_TESTS)) $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) $(SLOW_TESTS) $(ARGS)

# The C under ASan and UBSan, or with SANITIZER=thread under TSan.
test-sanitizers: .venv/.dev
	scripts/sanitize.sh $(BIN)/python $(or $(SANITIZER),address) $(ARGS)

# On real weights of 1B to 3B parameters: 9 GB to download, and 20 GB of memory.
test-models: .venv/.dev
	$(BIN)/pytest -o pythonpath="tests ." --timeout 1800 $(or $(ARGS),tests_models)

# Against two real vLLM servers: make test-vllm VLLM=/path/to/vllm
test-vllm: .venv/.dev
	tests_vllm/run.sh $(BIN)/python "$(or $(VLLM),vllm)" $(ARGS)

test-vllm-short: .venv/.dev
	tests_vllm/run.sh $(BIN)/python "$(or $(VLLM),vllm)" $(SHORT_VLLM_TESTS) $(ARGS)

# 2,000 requests to the real model while workers fail: make chaos SEED=1
chaos: .venv/.dev
	CHAOS_REQUESTS=$(or $(REQUESTS),2000) CHAOS_SEED=$(SEED) $(BIN)/pytest tests/chaos -k reference_text -s

soak: .venv/.dev
	SOAK_MINUTES=$(or $(MINUTES),30) CHAOS_SEED=$(SEED) $(BIN)/pytest tests/chaos -k soak -s

# Tercet beside its peers: make bench LLAMA=llama.cpp/build/bin GGUF=models VLLM=/path/to/vllm ARGS="--only decode"
bench: .venv/.dev
	@PYTHONPATH=scripts exec $(BIN)/python -m compare $(if $(LLAMA),--llama "$(LLAMA)") $(if $(GGUF),--gguf "$(GGUF)") \
		$(if $(VLLM),--vllm "$(VLLM)") $(if $(ROUTER),--router "$(ROUTER)") $(if $(TRACE),--trace "$(TRACE)") \
		$(if $(MOONCAKE),--mooncake "$(MOONCAKE)") $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports importlinter.toml
	$(BIN)/python scripts/generate.py --check

generate: .venv/.dev
	$(BIN)/python scripts/generate.py

# Brings constraints.txt in line with pyproject.toml. For the newest versions: make pins ARGS=--upgrade
pins: | $(BIN)/pip
	@$(PIP) uv
	$(BIN)/python scripts/pins.py $(ARGS)

# With VLLM=/path/to/vllm, also the tests on vLLM.
e2e: .venv/.dev
	VLLM="$(VLLM)" deploy/kind-e2e.sh $(ARGS)

# The operator, the demo pool, Prometheus and Grafana on a kind cluster. Neither needs .venv.
kind-up:
	@deploy/kind/up.sh

kind-down:
	kind delete cluster --name tercet

$(BIN)/pip:
	@$(or $(PYTHON),false) $(NEW_ENOUGH) || \
		{ echo "error: Tercet needs Python 3.11 or later; name one with PYTHON=/path/to/python" >&2; exit 1; }
	@$(PYTHON) scripts/check_compiler.py
	$(PYTHON) -m venv .venv

.venv/.tercet: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing Tercet into .venv and compiling its C. The first time takes a minute or two."
	@$(PIP) --constraint $(PINS) --editable .
	@touch $@

.venv/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing Tercet and its test tools into .venv. The first time takes a few minutes."
	@$(PIP) --constraint $(PINS) --editable '.[dev]'
	@touch $@ .venv/.tercet
