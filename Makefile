# Every target does its own set-up, in .venv, with the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: demo test lint bench wheel

demo: .venv/.demo
	$(BIN)/duologue talk --input examples/conversation.opus --output out/demo.wav --realtime --timeline
	@echo "Wrote out/demo.wav (left: model, right: user), out/demo.json and out/demo.png"

test: .venv/.peers
	$(BIN)/python -m pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# SPEECH is a recording, or a folder of them, with 30 s of speech or more. pip builds rustymimi,
# which takes a Rust toolchain; without one, the benchmark leaves that peer out.
bench: .venv/.peers
	-$(INSTALL) rustymimi
	$(BIN)/duologue bench codec "$(or $(SPEECH),$(error Run: make bench SPEECH=FILE_OR_FOLDER))"
	$(BIN)/duologue bench parts "$(SPEECH)"

# As a newcomer gets it: a built wheel, with the newest versions of all but torch, and no compiler.
wheel:
	rm -rf build/wheel && $(PYTHON) -m venv build/wheel
	build/wheel/bin/pip wheel --no-deps --wheel-dir build/wheel .
	build/wheel/bin/pip install --only-binary :all: build/wheel/*.whl $$(grep ^torch== constraints.txt)
	cd build/wheel && bin/duologue speak "What is the capital of France?" --output question.wav
	cd build/wheel && bin/duologue talk --input question.wav --output answer.wav | grep Paris

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[plot]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@

# Oracles for tests and benchmarks. The pins of moshi and Pipecat conflict with constraints.txt,
# and both run without them.
.venv/.peers: .venv/.dev
	$(INSTALL) einops sphn
	$(INSTALL) aiofiles aiohttp audioop-lts docstring_parser loguru loudness Markdown num2words \
		python-dotenv resampy sentencex soundfile
	$(INSTALL) --no-deps moshi pipecat-ai
	touch $@
