# Needs Python 3.10 or newer, make and a C compiler. All else is installed into .venv and .nox.
PYTHON ?= python3
ENGINE ?= lmdeploy
ROWS ?=

NOX := PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/nox

.PHONY: demo test test-rest test-cpu-rows lint matrix bench clean prerequisites

demo: .venv/ready
	@$(NOX) --session demo -- "$(ENGINE)"

# Two halves of about equal length, side by side: starting an engine keeps only one core busy.
test: .venv/ready
	@$(MAKE) --no-print-directory --keep-going --jobs=2 test-rest test-cpu-rows

test-rest: .venv/ready
	@$(NOX) --tags rest

# Its output comes in one piece, at its end.
test-cpu-rows: .venv/ready
	@output=$$($(NOX) --tags cpu-rows 2>&1); status=$$?; printf '%s\n' "$$output"; exit $$status

lint: .venv/ready
	@$(NOX) --session lint

matrix: .venv/ready
	@$(NOX) $(if $(ROWS),--session $(foreach name,$(ROWS),"matrix($(name))"),--session long matrix)

bench: .venv/ready
	@$(NOX) --session bench -- $(ARGS)

clean:
	rm -rf .venv .nox build

.venv/ready: Makefile | prerequisites
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet "nox>=2025.2" "uv>=0.8" "packaging>=22" "wrapt>=1.16"
	@touch $@

prerequisites:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || \
	  { echo "Python 3.10 or newer is needed: install it, or name it with PYTHON=/path/to/python." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || \
	  { echo "Python's venv module is needed: on Debian or Ubuntu, install python3-venv." >&2; exit 1; }
	@command -v $(firstword $(CC)) >/dev/null || \
	  { echo "A C compiler is needed: install gcc or clang, or name one with CC=/path/to/cc." >&2; exit 1; }
