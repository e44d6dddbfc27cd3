# Builds a wheel for each platform and Python in pyproject.toml, and runs the demo on it.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-24.04
          - os: ubuntu-24.04-arm
          - os: macos-15
          - { os: windows-2025, msystem: clang64 }
          - { os: windows-11-arm, msystem: clangarm64 }
    steps:
      - uses: actions/checkout@v4
      - if: matrix.msystem
        id: msys2
        uses: msys2/setup-msys2@v2
        with:
          msystem: ${{ matrix.msystem }}
          pacboy: clang:p
      - if: matrix.msystem
        shell: bash
        run: echo 'CC=${{ steps.msys2.outputs.msys2-location }}\${{ matrix.msystem }}\bin\clang.exe' >> "$GITHUB_ENV"
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel>=4,<5"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
