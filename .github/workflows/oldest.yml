name: Oldest releases

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  recorder:
    strategy:
      fail-fast: false
      matrix:
        session: [oldest-torch, compat]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.session == 'oldest-torch'
      - run: pip install --constraint constraints.txt nox
      - run: nox --sessions ${{ matrix.session }}
