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
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # setup-python's interpreters are built for the runner's glibc, which is newer than Debian 12's.
      - name: Install the Python for the newest jax
        run: |
          micromamba create --quiet --yes --prefix /opt/newer --channel conda-forge python=3.13
          ln -s /opt/newer/bin/python3.13 /usr/local/bin/python3.13
      - run: .ci/run
