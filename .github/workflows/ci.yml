name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install --yes git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run

  # A wheel needs the glibc that it was built on, so these are built on one as old as PyTorch's.
  distributions:
    if: github.ref_type == 'tag'
    needs: checks
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        cuda: [12.8.1, 13.0.1]
    container: nvidia/cuda:${{ matrix.cuda }}-devel-rockylinux8
    steps:
      - run: dnf install --assumeyes gcc-toolset-12-gcc-c++ git make python3.12-pip
      - uses: actions/checkout@v4
      - run: scl enable gcc-toolset-12 'make wheel PYTHON=python3.12'
      - uses: actions/upload-artifact@v4
        with:
          name: cuda-${{ matrix.cuda }}
          path: dist
