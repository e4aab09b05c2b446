# A tag such as v0.1.0 makes a draft release. A run by hand only builds, and keeps the files as artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  package:
    runs-on: ubuntu-24.04
    # The oldest C library that the binary is to run with.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the package and the tarball
        env:
          AMQPLUG_MAINTAINER: ${{ vars.AMQPLUG_MAINTAINER }}
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update
          apt-get install -y --no-install-recommends dpkg-dev
          host/packaging/build
      - name: Install the package
        run: |
          apt-get install -y --no-install-recommends ./target/dist/amqplug_*.deb
          amqplug check /etc/amqplug/amqplug.toml
      - name: Compare the version with the tag
        if: github.ref_type == 'tag'
        run: |
          version=$(amqplug --version)
          if [[ v${version##* } != "$GITHUB_REF_NAME" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the binary says $version"
            exit 1
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: package
          path: target/dist/amqplug*
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        run: |
          docker build --file examples/deploy/Dockerfile --tag amqplug .
          docker run --rm amqplug check amqp://localhost
          version=$(docker run --rm amqplug --version)
          version=${version##* }
          docker tag amqplug "amqplug:$version"
          docker save "amqplug:$version" | gzip --no-name >"amqplug-$version-image-amd64.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: amqplug-*-image-amd64.tar.gz
          if-no-files-found: error

  release:
    if: github.event_name == 'push'
    needs: [package, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Make a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum amqplug* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes amqplug* SHA256SUMS
