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
          python-version: "3.11"
      # Two environments with torch's CUDA build need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      TORCH: torch
      PACKAGES: -c .ci/oldest.txt
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ./run test
      - run: ./run standin
      - run: ./run compile
