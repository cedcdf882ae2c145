name: matrix

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The CPU build of torch. PyPI has only the CUDA one.
  PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/ https://download.pytorch.org/whl/cpu/torchvision/

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: docker://rhysd/actionlint:1.7.7
      - run: .ci/run

  # The sessions of `make matrix` that need no engine.
  session:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: long, python: "3.11" }
          - { session: simulator, python: "3.11", markers: vendor_library and long }
          - { session: triton, python: "3.11", markers: long }
          - { session: makers(msmodelslim), python: "3.11" }
          - { session: makers(llmcompressor), python: "3.11" }
          - { session: makers(llmcompressor_0_13), python: "3.11" }
          - { session: makers(gptqmodel), python: "3.11" }
          - { session: makers(autoawq), python: "3.11" }
          - { session: renames, python: "3.11" }
          - { session: ray, python: "3.11" }
          - { session: patching(3.10), python: "3.10" }
          - { session: patching(3.13), python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Ray's tests run in a network namespace of their own, which Ubuntu forbids by default.
      - if: matrix.session == 'ray'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make .venv/ready
      - run: PATH="$PWD/.venv/bin:$PATH" nox --session "$SESSION" -- ${MARKERS:+-m "$MARKERS"}
        env:
          SESSION: ${{ matrix.session }}
          MARKERS: ${{ matrix.markers }}

  # A pull request may not break a Python name that the docs show.
  api:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/ready
      - run: PATH="$PWD/.venv/bin:$PATH" nox --session api -- "origin/$GITHUB_BASE_REF"

  # The rows come from tools/rows.toml.
  rows:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.rows.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - id: rows
        run: |
          echo "names=$(python -m tools.rows)" >> "$GITHUB_OUTPUT"

  row:
    needs: rows
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.rows.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: contains(matrix.name, 'mooncake')
        run: sudo apt-get install --yes libibverbs1
      - run: make matrix ROWS="$ROW"
        env:
          ROW: ${{ matrix.name }}
