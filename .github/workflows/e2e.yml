name: End to end

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  # The runner comes with Docker, kind, kubectl and Helm.
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          # The upgrade test builds the last release.
          fetch-depth: 0
      - uses: ./.github/actions/install
      - run: make e2e
