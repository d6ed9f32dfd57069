name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container:
      image: debian:12  # The native wheel bundles Debian's Gloo.
      options: --privileged --init
    steps:
      - name: Install what the Makefile needs in order to start
        run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates curl git make python3 python3-venv
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Check that the tag is the version
        run: grep -F "project(horovod VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: make system-packages wheel test test-manylinux
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: build/dist*/*.whl
          if-no-files-found: error

  publish:
    needs: wheels
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      - name: Attach the wheels to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --notes "See CHANGELOG.md." ./*/*.whl
