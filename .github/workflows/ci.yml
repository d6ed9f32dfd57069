name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests make hosts out of namespaces, and need an init that reaps their processes.
      options: --privileged --init
    steps:
      - name: Install what the Makefile needs in order to start
        run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3 python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
