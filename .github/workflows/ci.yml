name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: newer
        with:
          python-version: "3.13"
          update-environment: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ln -s "${{ steps.newer.outputs.python-path }}" /usr/local/bin/python3.13
      - run: .ci/run
