# Each target makes the virtual environments that it needs under .venv/.
PYTHON ?= python3
BOTH = .venv/both/bin
LATEST = .venv/latest/bin
HELPERS = PYTHONPATH="$(CURDIR)/tests/support:$(CURDIR)/tests/engines"

.PHONY: demo test test-engines lint bench soak zoo zoo-pretrained clean

demo: .venv/latest/ready
	$(LATEST)/trainprobe demo --out runs/demo

test: lint .venv/latest/ready
	$(BOTH)/pytest -n 2 --dist loadfile -q
	$(LATEST)/pytest -n 2 --dist loadfile -q -m "not install" --ignore tests/adapters/mindspore --ignore tests/adapters/trainers

test-engines: .venv/engines/ready
	PATH="$(CURDIR)/.venv/engines/bin:$$PATH" pytest -q tests/engines/heavy_engines.py

# mypy and import-linter cannot follow the package mapping in pyproject.toml, so they get a tree of links.
lint: .venv/both/ready
	$(BOTH)/ruff check .
	$(BOTH)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint/trainprobe
	ln -s "$(CURDIR)"/probe/* "$(CURDIR)/adapters" "$(CURDIR)/exporters" build/lint/trainprobe/
	$(BOTH)/mypy -p trainprobe
	PYTHONPATH=build/lint $(BOTH)/lint-imports --no-cache

bench: .venv/bench/ready
	$(HELPERS) .venv/bench/bin/python tests/bench/main.py "$(ONLY)"

zoo: .venv/both/ready
	$(HELPERS) $(BOTH)/python tests/zoo/main.py "$(ONLY)"

zoo-pretrained: .venv/both/ready
	$(BOTH)/python tests/zoo/distilgpt2.py

soak: .venv/latest/ready
	TRAINPROBE_KILLS=200 $(LATEST)/pytest -q tests/exporters/test_death.py -k a_kill

clean:
	rm -rf .venv build runs *.egg-info

.venv/%/ready: tests/requirements/%.txt pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet -r $<
	touch $@
