name: latest agents
on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  latest:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - uses: actions/setup-node@v4
        with:
          node-version: "26"
      - name: Allow the network namespace that real agents run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m venv .venv && .venv/bin/python -m pip install --editable ".[test]"
      - run: npm install --prefix tests/real/lab --ignore-scripts --no-audit --no-fund
      - run: tests/real/latest
