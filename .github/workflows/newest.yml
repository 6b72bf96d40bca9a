name: Newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ./run test tests/test_private_names.py
      # Release candidates show a moved name before users meet it.
      - run: .venv/bin/pip install --upgrade --pre transformers peft trl accelerate datasets
      - run: ./run test
