# Each target makes the virtual environments that it needs under .venv/.
PYTHON ?= python3
BOTH = .venv/both/bin
LATEST = .venv/latest/bin
# Modules are compiled when a process first needs them, and kept for the hundreds that follow.
unexport PYTHONDONTWRITEBYTECODE
HELPERS = PYTHONPATH="$(CURDIR)/tests/support:$(CURDIR)/tests/engines"
ENGINES = PATH="$(CURDIR)/.venv/engines/bin:$$PATH"
OLDER_DEEPSPEEDS = 0.14.5 0.16.9 0.19.4
DEVICE_TESTS = tests/kernels/test_devices.py tests/adapters/torch/test_no_waiting.py tests/device/real_training.py tests/device/trials.py
LOCKS = tests/requirements/locks
PYTHON_VERSION = $(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2])")
REPORT ?= build/device-report.txt
# What the version of NumPy or pyarrow can bear on, less what is slow or needs the other environment's packages.
BESIDE_NUMPY_2 = tests/kernels tests/rules tests/analysis tests/exporters/test_formats.py tests/exporters/test_convert.py \
	tests/api tests/adapters/torch/test_steps.py --ignore tests/analysis/report \
	-m "not slow" --ignore tests/analysis/test_compare.py \
	--deselect tests/rules/test_zoo.py::test_every_rule_has_a_faulty_program --ignore tests/rules/test_copies_and_start.py \
	--ignore tests/kernels/test_start.py --ignore tests/analysis/test_ports.py --ignore tests/analysis/test_operations.py \
	--ignore tests/rules/test_reports.py -k "not (mindspore or triton or dask or tensorboard or fsdp2 or another_order or compiled or the_demo)"
VERSIONS = $(shell sed -n 's/^\([a-z]*\) .*/\1/p' tests/versions/environments.txt)
ON_EACH_VERSION = tests/kernels/test_stats.py tests/kernels/test_devices.py tests/adapters/torch tests/versions \
	tests/rules/test_origins.py tests/engines/test_bad_step_ranks.py tests/cli/test_check.py -k "not (triton or inductor)"
ON_THE_OLDEST = tests/adapters/torch/test_steps.py tests/adapters/mindspore/test_feed.py tests/versions/ascend_lists.py \
	tests/adapters/mindspore/test_bad_step.py -k "not (inductor or compiled_optimizer)"

.PRECIOUS: .venv/version-%/ready
.PHONY: help demo quick docs site lock test test-oldest test-versions test-aarch64 test-ports test-both test-slow test-latest browser test-engines test-deepspeed test-device device-report links lint bench soak zoo zoo-pretrained clean

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile

demo: .venv/latest/ready ## Train a small transformer, record it and print the summary.
	$(LATEST)/trainprobe demo --out runs/demo

# The smaller environment is made and tested while the larger one installs.
test: ## Run the linters, build the manual and run the tests.
	$(MAKE) --no-print-directory -j 2 lint test-latest $(ALSO) site test-both

test-both: browser .venv/both/ready .venv/triton_ascend/ready
	$(BOTH)/pytest -n 2 --dist loadfile -q -m "not slow"

test-slow: .venv/both/ready ## Run the tests that are marked slow.
	$(BOTH)/pytest -n 2 --dist loadfile -q -m slow

test-latest: .venv/latest/ready
	$(LATEST)/pytest -q $(BESIDE_NUMPY_2)

test-oldest: .venv/version-oldest/ready .venv/torch_npu/ready ## Run a short set on the oldest PyTorch and MindSpore. Needs micromamba.
	TORCH_NPU="$(CURDIR)/.venv/torch_npu" $(<D)/bin/pytest -q $(ON_THE_OLDEST)

test-versions: $(VERSIONS:%=test-version-%) ## Run the core tests on each line of tests/versions/environments.txt. Needs micromamba.

test-version-%: .venv/version-%/ready
	$(<D)/bin/pytest -n 2 --dist loadfile -q $(ON_EACH_VERSION) $(if $(shell grep '^$* .*mindspore' tests/versions/environments.txt),tests/adapters/mindspore,-k 'not (triton or inductor or mindspore)')

test-aarch64: ## Run the CPU kernel's tests under QEMU.
	tests/versions/aarch64.sh .venv/aarch64

test-ports: .venv/both/ready ## Compare each faulty port to MindSpore with its original.
	ALL_PORTS=1 $(BOTH)/pytest -q tests/analysis/test_ports.py

quick: lint ## Run the linters and the tests of the core.
	$(BOTH)/pytest -n 2 -q tests/core tests/api tests/test_docs.py tests/rules/test_claims.py

# The report's tests drive a real Chromium.
browser:
	command -v chromedriver || test -x .venv/browser/bin/chromedriver || tests/support/unpack_chromium.sh .venv/browser

docs: .venv/both/ready ## Rewrite the generated tables, and build the manual in build/site.
	$(BOTH)/python tests/support/reference.py
	$(MAKE) --no-print-directory site

# It fails on a broken link, and on a page that the navigation lacks.
site: .venv/both/ready links
	NO_MKDOCS_2_WARNING=1 $(BOTH)/mkdocs build

# PyTorch is pinned in the requirements themselves: its version names the build, which differs between machines.
lock: ## Pin the test environments anew, for this Python.
	rm -rf .venv/both .venv/latest $(LOCKS)/*-$(PYTHON_VERSION).txt
	$(MAKE) --no-print-directory -j 2 .venv/both/ready .venv/latest/ready
	for name in both latest; do \
		.venv/$$name/bin/pip list --format freeze --exclude-editable --exclude torch --exclude pip >$(LOCKS)/$$name-$(PYTHON_VERSION).txt; \
	done

test-engines: .venv/engines/ready ## Test DeepSpeed, Megatron-core and few-bit optimizers.
	$(ENGINES) pytest -q tests/engines/heavy_engines.py tests/engines/heavy_optimizers.py

test-deepspeed: $(OLDER_DEEPSPEEDS:%=test-deepspeed-%) ## Test older versions of DeepSpeed.

test-deepspeed-%: .venv/engines/ready
	test -d .venv/deepspeed-$* || $(ENGINES) DS_ACCELERATOR=cpu pip install --quiet --no-deps --no-build-isolation \
		--target .venv/deepspeed-$* deepspeed==$*
	$(ENGINES) PYTHONPATH="$(CURDIR)/.venv/deepspeed-$*" pytest -q tests/engines/heavy_engines.py -k "not megatron"

# The package without an install. mypy and import-linter need it too: they cannot follow the mapping in pyproject.toml.
links:
	rm -rf build/links && mkdir -p build/links/trainprobe
	ln -s "$(CURDIR)"/probe/* "$(CURDIR)/adapters" "$(CURDIR)/exporters" build/links/trainprobe/

lint: .venv/both/ready links ## Run ruff, mypy and the check of the layers.
	$(BOTH)/ruff check .
	$(BOTH)/ruff format --check .
	$(BOTH)/mypy -p trainprobe
	PYTHONPATH=build/links $(BOTH)/lint-imports --no-cache

bench: .venv/$(if $(DEVICE),device,bench)/ready ## Run the benchmarks. ONLY=word picks some, and DEVICE=cuda those for a device.
	DEVICE=$(DEVICE) RECORD=$(RECORD) $(HELPERS) $(<D)/bin/python tests/bench/main.py "$(ONLY)"

test-device: .venv/device/ready ## Run the self-test and the device tests on DEVICE=cuda or npu.
	.venv/device/bin/trainprobe selftest --device $(DEVICE)
	TRAINPROBE_TEST_DEVICE=$(DEVICE) .venv/device/bin/pytest -q $(DEVICE_TESTS)

# For a machine with no network: it takes the packages that $(PYTHON) has.
device-report: links ## Test and benchmark DEVICE with the packages that are there, and write a report.
	$(HELPERS):"$(CURDIR)/build/links:$$PYTHONPATH" $(PYTHON) tests/device/main.py $(or $(DEVICE),cuda) $(REPORT) $(DEVICE_TESTS)

zoo: .venv/both/ready ## Score the rules on faulty and healthy programs. ONLY=word picks some.
	$(HELPERS) $(BOTH)/python tests/zoo/main.py "$(ONLY)"

zoo-pretrained: .venv/both/ready ## Score the rules on fine-tuning distilgpt2, which is downloaded.
	$(BOTH)/python tests/zoo/distilgpt2.py

soak: .venv/latest/ready ## Kill 200 recording processes, and pre-empt and resume 200 random jobs.
	TRAINPROBE_KILLS=200 $(LATEST)/pytest -q tests/exporters/test_death.py -k a_kill
	OMP_NUM_THREADS=1 $(LATEST)/python tests/engines/soak.py 0 200

clean: ## Delete the environments, the builds and runs/.
	rm -rf .venv build runs *.egg-info

# It builds on the machine's own PyTorch, which is the one that fits its device.
.venv/device/ready: VENV_OPTIONS = --system-site-packages

.venv/version-%/ready: tests/versions/environments.txt pyproject.toml
	tests/versions/build.sh $* "$(CURDIR)/$(@D)"
	touch $@

# Only its list of operators is read.
.venv/torch_npu/ready:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --python-version 3.10 --only-binary :all: --target $(@D) torch-npu==2.1.0.post17
	touch $@

# It takes Triton's own name, so it stays in a folder of its own. Only its compiler is run.
.venv/triton_ascend/ready:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) triton-ascend==3.2.0 pybind11
	find $(@D) -name triton-adapter-opt -exec chmod +x {} +
	touch $@

.venv/%/ready: tests/requirements/%.txt pyproject.toml
	$(PYTHON) -m venv $(VENV_OPTIONS) .venv/$*
	.venv/$*/bin/pip install --quiet --no-compile -r $< $(addprefix -c ,$(wildcard $(LOCKS)/$*-$(PYTHON_VERSION).txt))
	touch $@
