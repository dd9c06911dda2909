name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The install check has pip clone this checkout.
          persist-credentials: false

      - name: Make room for PyTorch and the models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml

      # The archives depend on the recipes, and on the PyTorch that pyproject.toml pins.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/anabranch
            ~/.cache/huggingface
          key: models-${{ hashFiles('tools/export_models.py', 'pyproject.toml') }}

      - run: .ci/run
