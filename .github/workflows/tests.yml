name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: make lint
      - run: .ci/lint-workflows

  test:
    name: test (${{ matrix.python }}, ${{ matrix.versions }} versions)
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", versions: pinned}
          - {python: "3.13", versions: pinned}
          - {python: "3.11", versions: lowest}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          python: ${{ matrix.python }}
      - name: Take the lowest versions that pyproject.toml admits
        if: matrix.versions == 'lowest'
        run: |
          python scripts/pins.py --lowest >"$RUNNER_TEMP/lowest.txt"
          echo "PINS=$RUNNER_TEMP/lowest.txt" >>"$GITHUB_ENV"
      - run: .ci/install-prometheus
      - run: make test test-slow
        env:
          TERCET_REQUIRE_PROMETHEUS: "1"

  sanitizers:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        sanitizer: [address, thread]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: make test-sanitizers
        env:
          SANITIZER: ${{ matrix.sanitizer }}

  # No other job runs the NEON kernels against the reference.
  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - run: make test ARGS="tests/workers/backends"
