name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Debian has the browsers as plain packages, and ppc64el in its usual sources.
  linux:
    runs-on: ubuntu-latest
    container: rust:bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: cargo xtask test

  # These run on Metal, and on DX12 through WARP.
  others:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, backend: metal, compiler: "" }
          - { os: windows-latest, backend: dx12, compiler: fxc }
          - { os: windows-latest, backend: dx12, compiler: staticdxc }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      CORACLE_TEST_REQUIRE: gpu
      FEATURES: ${{ matrix.compiler == 'staticdxc' && '--features coracle-native/static-dxc' || '' }}
      WGPU_BACKEND: ${{ matrix.backend }}
      WGPU_DX12_COMPILER: ${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v5
      - run: cargo run --locked ${{ env.FEATURES }} -- check --device gpu
      - run: cargo test --locked --no-fail-fast ${{ env.FEATURES }}
