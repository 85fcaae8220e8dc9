# A tag such as v0.2.0 builds, tests and publishes. A run by hand stops before publishing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: test -f "dist/llama_cpp_native-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v5
        with:
          name: dist-source
          path: dist/*.tar.gz

  wheels:
    name: ${{ matrix.runner }} ${{ matrix.arch }}
    needs: sdist
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
          - { runner: ubuntu-24.04-arm, arch: armv7l }
          - { runner: macos-15, arch: arm64 }
          - { runner: windows-2025, arch: AMD64 }
    steps:
      # Built from the sdist, so that a file which it lacks fails the release.
      - uses: actions/download-artifact@v5
        with:
          name: dist-source
      - run: tar -xzf ./*.tar.gz --strip-components=1
        shell: bash
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel~=4.4"
      - run: python -m cibuildwheel --archs ${{ matrix.arch }} --output-dir wheelhouse
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.runner }}-${{ matrix.arch }}
          path: wheelhouse/*.whl

  publish:
    if: github.event_name == 'push'
    needs: wheels
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write # trusted publishing, with no stored token
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
