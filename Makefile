# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN = .venv/bin
# Other people's servers and agents reach for outside addresses, so they get no keys and no route out. Linux only.
OFFLINE = env -i PATH="$$PATH" HOME="$$HOME" unshare --user --map-root-user --net --pid --fork --mount-proc --kill-child \
	sh -c 'ip link set lo up && env "$$@"' offline

.PHONY: demo test lint docs bench bench-peers bench-accuracy bench-model bench-sidecar bench-vllm bench-templates soak fuzz test-oldest test-install test-js test-agents test-litellm test-model test-ray test-vllm

define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet $(1)
	touch $@
endef

.venv/ready: pyproject.toml
	$(call install,--editable '.[all]' --group dev)

.venv-demo/ready: pyproject.toml
	$(call install,--editable '.[server]')

demo: .venv-demo/ready
	.venv-demo/bin/guardmw demo

test: .venv/ready
	$(BIN)/python -m compileall -q guardmw  # many tests start a Python of their own
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)  # on two cores, since some tests wait

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/ready
	$(BIN)/mkdocs build --strict

# The rest run outside CI.

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

# forge needs Python 3.12, which PYTHON can name.
.venv-forge/ready:
	$(call install,forge-guardrails==0.10.0)

bench-sidecar: .venv/ready .venv-forge/ready .venv-litellm/ready
	$(OFFLINE) FORGE_ENV=.venv-forge LITELLM_ENV=.venv-litellm $(BIN)/python -m benchmarks.sidecar

bench-vllm: .venv-vllm/ready
	$(OFFLINE) .venv-vllm/bin/python -m benchmarks.in_vllm

bench-templates: .venv/ready
	$(BIN)/python -m benchmarks.templates $(ARGS)
	$(BIN)/python -m benchmarks.histories $(ARGS)
	$(BIN)/python -m benchmarks.notes $(ARGS)

soak: .venv/ready
	$(BIN)/python -m benchmarks.soak

# Each lower bound in pyproject.toml, as a pin. Pinning typing-extensions would hold the SDKs back by years.
.venv-oldest/ready: pyproject.toml
	mkdir -p $(@D)
	grep -oE '"[a-z0-9-]+>=[0-9][^"]*"' pyproject.toml | tr -d '"' | grep -v typing-extensions | sed 's/>=/==/' > $(@D)/pins.txt
	$(call install,--constraint $(@D)/pins.txt --editable '.[all]' --group test)

# The agent frameworks need newer releases than these, and so does an openai that can read llama.cpp's Responses
# or whose types let a web search be `incomplete`.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest --numprocesses 3 --dist worksteal --ignore tests/clients \
		-k "not test_an_agent and not llama_cpp_gets and not (cut_server_tool and web_search_call)" $(ARGS)

test-install: .venv/ready
	$(BIN)/pytest tests/installing.py

tests/js/node_modules: tests/js/package.json
	cd tests/js && npm install --no-package-lock --no-audit --no-fund
	touch $@

test-js: .venv/ready tests/js/node_modules
	$(BIN)/pytest tests/js/clients.py

define need_node_22
	@node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null || \
		{ echo 'The coding agents need Node 22 or later on PATH.' >&2; exit 1; }
endef

tests/agents/node_modules: tests/agents/package.json
	$(need_node_22)
	cd tests/agents && npm install --no-package-lock --no-audit --no-fund
	touch $@

test-agents: .venv/ready tests/agents/node_modules
	$(need_node_22)
	$(OFFLINE) $(BIN)/python -m tests.agents $(ARGS)

.venv-fuzz/ready: pyproject.toml
	$(call install,--editable . atheris --group test)

fuzz: .venv-fuzz/ready
	.venv-fuzz/bin/python -m fuzz $(ARGS)

.venv-model/ready:
	$(call install,torch==2.13.0 'transformers[serving]' requests)

.venv-model/hub: .venv-model/ready
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_CACHE=$@ .venv-model/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude '*/*'
	touch $@

test-model: .venv/ready .venv-model/hub
	$(OFFLINE) HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv-model/hub MODEL_ENV=.venv-model $(BIN)/pytest tests/model/real_model.py

.venv-litellm/ready: pyproject.toml
	$(call install,--editable . 'litellm[proxy]')

test-litellm: .venv/ready .venv-litellm/ready
	$(OFFLINE) LITELLM_ENV=.venv-litellm $(BIN)/pytest tests/gateways/litellm_recipes.py

.venv-ray/ready: pyproject.toml
	$(call install,--editable . 'ray[serve]' --group test)

test-ray: .venv-ray/ready
	$(OFFLINE) .venv-ray/bin/python -m pytest tests/model/ray_replicas.py

.venv-vllm/libraries: pyproject.toml tests/vllm/requirements.txt benchmarks/peers-requirements.txt
	$(call install,--editable '.[server]' --requirement tests/vllm/requirements.txt --group test)

# vLLM's own dependencies are for a GPU, so it is installed without them.
.venv-vllm/ready: .venv-vllm/libraries
	$(call install,--no-deps vllm==0.33.0 xgrammar==0.2.8)

test-vllm: .venv-vllm/ready
	$(OFFLINE) .venv-vllm/bin/pytest tests/vllm/rollout.py tests/vllm/detecting.py $(ARGS)

# The peers' own dependencies are for a GPU, so they are installed without them.
.venv-peers/libraries: pyproject.toml benchmarks/peers-requirements.txt
	$(call install,--editable . --requirement benchmarks/peers-requirements.txt)

.venv-peers/ready: .venv-peers/libraries
	$(call install,--no-deps vllm==0.33.0 sglang==0.5.23 xgrammar==0.2.8)

bench-peers: .venv-peers/ready
	$(OFFLINE) .venv-peers/bin/python -m benchmarks.peers $(ARGS)

# Only BFCL's questions and answers are read, so its dependencies are left out.
BFCL = --no-deps bfcl-eval==2026.3.23

.venv-peers/bfcl: .venv-peers/ready
	$(call install,$(BFCL))

bench-accuracy: .venv-peers/bfcl
	$(OFFLINE) .venv-peers/bin/python -m benchmarks.accuracy $(ARGS)

.venv-llama/libraries: pyproject.toml benchmarks/model-requirements.txt
	$(call install,--editable '.[schema]' --requirement benchmarks/model-requirements.txt)

.venv-llama/ready: .venv-llama/libraries
	$(call install,$(BFCL))

bench-model: .venv-llama/ready
	HF_HUB_DISABLE_TELEMETRY=1 .venv-llama/bin/python -m benchmarks.model $(ARGS)
	HF_HUB_DISABLE_TELEMETRY=1 .venv-llama/bin/python -m benchmarks.model.by_prompt $(ARGS)
	HF_HUB_DISABLE_TELEMETRY=1 .venv-llama/bin/python -m benchmarks.model.heeding $(ARGS)
