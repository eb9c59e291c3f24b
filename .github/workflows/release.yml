# Publishes a tag such as v0.2.0: the wheels and the Python package on PyPI, the TypeScript package on npm, and the
# tarballs on the tag's release. Each registry must first be told to trust this workflow and its environment `release`.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  server:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The image decides the oldest C library that the program runs with.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install --yes --no-install-recommends python3-venv
      - run: packaging/build
      - uses: actions/upload-artifact@v4
        with:
          name: server-${{ matrix.runner }}
          path: dist

  publish:
    needs: server
    runs-on: ubuntu-24.04
    environment: release
    timeout-minutes: 20
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Build the SDKs
        run: |
          pipx run build --wheel --outdir dist sdk/python
          npm --prefix sdk/typescript pkg set "repository.url=git+$GITHUB_SERVER_URL/$GITHUB_REPOSITORY.git"
          npm pack --pack-destination dist ./sdk/typescript
      - name: Check that every package has the tag's version
        run: |
          version=${GITHUB_REF_NAME#v}
          mkdir wheels
          cp dist/toolbus_server-"$version"-*.whl dist/toolbus-"$version"-*.whl wheels
          test -f "dist/toolbus-$version.tgz"
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels
      - run: npm publish ./dist/toolbus-*.tgz
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md dist/*
        env:
          GH_TOKEN: ${{ github.token }}
