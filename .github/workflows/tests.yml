name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        # Each macOS brings its own Metal compiler.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      MLX_TRIPLE_REQUIRE_KERNEL_TESTS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Install
        run: uv venv --python 3.12 && uv pip install -e ".[test]"
      - name: Check that the kernels run on Metal
        shell: bash
        run: .venv/bin/mlx-triple doctor --json | jq -e '., .backend == "metal"'
      - name: Test
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest

  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the emulator's compiler
        run: sudo apt-get update && sudo apt-get install -y clang libclang-rt-dev
      - name: Test
        run: .ci/run
