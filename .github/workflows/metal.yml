# Builds the module on a Mac, and runs the Metal tests on its GPU. A hosted runner's GPU is virtual and has no
# simdgroup matrices, so name a runner on real hardware to try those kernels too.
name: Metal

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of the Mac to run on
        default: macos-15

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ inputs.runner || 'macos-15' }}
    timeout-minutes: 60
    env:
      MTL_DEBUG_LAYER: "1" # Apple's own check of every call
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install ".[test]"
      - run: llama-cpp doctor
      - run: python -m pytest -m metal
