# Each target first builds the environments that it needs, under $(VENVS), from nothing but Python.
PYTHON ?= python3
VENVS ?= .venvs
PYTEST_ARGS ?=
# How many suites run at a time. Each needs up to 6 GiB, and often waits for its processes, so three keep two cores busy.
JOBS ?= 3

# An environment's stamp is named after its inputs, so a change to them builds it afresh and a mere checkout does not.
stamp = $(VENVS)/$(1)/.built-$(firstword $(shell (pwd; cat pyproject.toml $(2)) | cksum))
platform = $(shell find $(addprefix tests/platforms/,$(1)) -maxdepth 2 \
	\( -name 'install.sh' -o -name 'requirements.*' -o -name 'pyproject.toml' \) | sort)

DEMO := $(call stamp,demo,requirements/demo.txt)
CORE := $(call stamp,core,requirements/demo.txt requirements/dev.txt)
PROTOC := $(call stamp,protoc,requirements/protoc.txt)
TRAINERS := $(call stamp,trainers,requirements/demo.txt requirements/dev.txt $(call platform,trainers))
VLLM := $(call stamp,vllm,$(call platform,vllm vllm_omni))
SGLANG := $(call stamp,sglang,$(call platform,sglang))
# Those two have the oldest releases that omnictl supports, which the Omni engines and verl need. These have the newest.
NEWEST_vllm := 0.36.0
NEWEST_sglang := 1.0.1
release = $(call stamp,$(1)-$(2),$(call platform,$(1)))

BIN := $(VENVS)/core/bin
# The longest come first, so that the jobs end together.
SUITES := system sglang vllm vllm_omni mixed install verl sglang_omni releases verl_sglang simulation core embedded parallel ray
OTHERS := $(filter-out system core,$(SUITES)) unit platforms
folder_of = $(wildcard $(addsuffix /$(1),tests tests/engines tests/system tests/trainers))
pytest = $(VENVS)/$(1)/bin/python -m pytest -p tests.helpers.no_skips $(PYTEST_ARGS)

export PYTHON
export OMNICTL_TEST_VENVS := $(abspath $(VENVS))
# Without cached bytecode, every engine that a test starts compiles its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test environments $(addprefix test-,$(SUITES)) try-vllm try-sglang \
	lint lint-python lint-types lint-imports lint-protos protos promise

help:
	@echo 'make demo       train a model a little, and push it into two running replicas'
	@echo 'make test       all tests, real engines included; or one of: $(addprefix test-,$(SUITES))'
	@echo 'make try-vllm   RELEASE=0.37.0: what that release breaks; or try-sglang'
	@echo 'make lint       ruff, mypy, import-linter, buf, and stale generated code'
	@echo 'make protos     write the Python code of protos/'
	@echo 'make promise    record the public surface, which later changes must keep'

demo: $(DEMO)
	$(VENVS)/demo/bin/omnictl demo

# The environments come first, or the short suites would start while the long ones wait for theirs.
test:
	-@$(MAKE) --no-print-directory --keep-going --jobs=$(JOBS) --output-sync=target environments
	@$(MAKE) --no-print-directory --keep-going --jobs=$(JOBS) --output-sync=target $(addprefix test-,$(SUITES))

environments: $(CORE) $(PROTOC) $(VLLM) $(SGLANG) $(foreach engine,vllm sglang,$(call release,$(engine),$(NEWEST_$(engine)))) $(TRAINERS)

test-core: $(CORE)
	$(call pytest,core) tests/unit

test-simulation test-embedded test-mixed test-install: test-%: $(CORE)
	$(call pytest,core) $(call folder_of,$*)

test-mixed: $(PROTOC) $(VLLM) $(SGLANG) $(TRAINERS)

# Every folder that no other suite runs, so that a new one cannot be forgotten.
test-system: $(CORE)
	$(call pytest,core) tests $(addprefix --ignore=,$(foreach suite,$(OTHERS),$(call folder_of,$(suite))))

test-vllm: $(call release,vllm,$(NEWEST_vllm))
	$(call pytest,vllm-$(NEWEST_vllm)) tests/engines/vllm

test-sglang: $(call release,sglang,$(NEWEST_sglang))
	$(call pytest,sglang-$(NEWEST_sglang)) tests/engines/sglang

test-releases: $(VLLM) $(SGLANG)
	$(call pytest,vllm) tests/engines/releases/test_vllm*.py
	$(call pytest,sglang) tests/engines/releases/test_sglang.py

try-vllm: $(call release,vllm,$(or $(RELEASE),$(NEWEST_vllm)))
	$(call pytest,$(notdir $(<D))) tests/engines/releases/test_vllm.py

try-sglang: $(call release,sglang,$(or $(RELEASE),$(NEWEST_sglang)))
	$(call pytest,$(notdir $(<D))) tests/engines/releases/test_sglang.py

test-vllm_omni test-verl test-ray: test-%: $(VLLM)
	$(call pytest,vllm) $(call folder_of,$*)

test-sglang_omni test-verl_sglang: test-%: $(SGLANG)
	$(call pytest,sglang) $(call folder_of,$*)

test-parallel: $(TRAINERS)
	$(call pytest,trainers) tests/trainers/parallel

lint:
	@$(MAKE) --no-print-directory --keep-going lint-python lint-types lint-imports lint-protos

lint-python: $(CORE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-types: $(CORE)
	$(BIN)/mypy

lint-imports: $(CORE)
	$(BIN)/lint-imports

lint-protos: $(CORE) $(PROTOC)
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/system/manual/released.binpb
	$(BIN)/buf format --diff --exit-code
	bash scripts/check_generated.sh $(abspath $(VENVS))/protoc/bin/python

# Adds to what is promised: the protos, and the Python names, arguments and flags that the manual shows.
promise: lint-protos
	$(BIN)/buf build --exclude-source-info --path protos/omnictl/v1 --output tests/system/manual/released.binpb
	$(BIN)/python -m tests.system.manual.surface

protos: $(CORE) $(PROTOC)
	$(BIN)/buf format --write
	bash scripts/generate.sh $(abspath $(VENVS))/protoc/bin/python

# Only an environment that this file built is ever deleted.
discard = @set -- $(@D)/.built-*; if [ -e "$$1" ]; then rm -rf $(@D); fi

# pip picks torch, because only pip follows a machine's pip configuration to a CPU build. uv is faster for the rest.
define install
	$(discard)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint requirements/demo.txt uv torch
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --requirement $(1) --editable '.[transformers]'
	@touch $@
endef

$(DEMO):
	$(call install,requirements/demo.txt)

$(CORE):
	$(call install,requirements/dev.txt)

$(TRAINERS): $(CORE)
	$(discard)
	bash tests/platforms/trainers/install.sh $(abspath $(@D)) $(abspath $(VENVS))/core
	@touch $@

$(PROTOC):
	$(discard)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement requirements/protoc.txt
	@touch $@

# The folder's name is the engine's, with any release after a dash.
RELEASES := $(foreach engine,vllm sglang,$(foreach one,$(NEWEST_$(engine)) $(RELEASE),$(call release,$(engine),$(one))))
folder = $(subst -, ,$(notdir $(@D)))
$(VLLM) $(SGLANG) $(sort $(RELEASES)):
	$(discard)
	bash tests/platforms/$(firstword $(folder))/install.sh $(abspath $(@D)) $(word 2,$(folder))
	@touch $@
