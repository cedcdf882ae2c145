name: upstream

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The newest release of each engine in dlpatch/releases/releases.toml, against the locks. No engine is installed.
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install --editable .
      - id: engines
        run: |
          dlpatch matrix --json | python -c 'import json, sys; print("names=" + " ".join(sorted({cell["engine"] for cell in json.load(sys.stdin)["cells"]})))' >> "$GITHUB_OUTPUT"
      - run: echo "$ENGINES" | xargs dlpatch check --github
        env:
          ENGINES: ${{ steps.engines.outputs.names }}
