name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      # Two environments with torch's CUDA build need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  # The GPU report needs no install, so that it runs on the older software of rented machines.
  gpu-image:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install -r .ci/gpu-image.txt
      - run: python bench/gpu_report.py --toy
      # Triton 3.6 spills up to 8 bytes in two tiles for sm_75, which the first job checks on Triton 3.9.
      - run: pytest -n auto tests/gramkernels/backends/gpu -m compiles -k "not sm_75"
