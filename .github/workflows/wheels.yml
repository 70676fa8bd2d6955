# Builds a wheel for each platform, and tests it there. This workflow has never run.
name: wheels
on:
  workflow_dispatch:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  samples:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make setup .venv/.oracles && .venv/bin/python tests/platform_samples.py samples
      - run: cp tests/other_platform.py tests/f16_range_cases.py samples
      - uses: actions/upload-artifact@v4
        with: { name: samples, path: samples }

  native:
    needs: samples
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: { name: samples, path: samples }
      - uses: pypa/cibuildwheel@v3.2.0
        env:
          CIBW_BUILD: cp311-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_TEST_EXTRAS: serve
          CIBW_TEST_REQUIRES: pytest
          CIBW_TEST_COMMAND: cd {project}/samples && python -m pytest --noconftest -c /dev/null other_platform.py
      - uses: actions/upload-artifact@v4
        with: { name: "wheel-${{ matrix.os }}", path: wheelhouse }

  # MSVC cannot compile sdrt's kernels, so MinGW cross-compiles them.
  windows-wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends g++-mingw-w64-x86-64-posix
      - run: make windows-wheel
      - uses: actions/upload-artifact@v4
        with: { name: wheel-windows, path: dist }

  windows:
    needs: [samples, windows-wheel]
    runs-on: windows-2022
    defaults:
      run: { shell: bash }
    steps:
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - uses: actions/download-artifact@v4
        with: { pattern: "{samples,wheel-windows}", merge-multiple: true }
      - run: pip install "$(echo ./*.whl)[serve]" pytest
      - run: python -m pytest other_platform.py
