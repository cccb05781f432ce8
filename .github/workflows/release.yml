name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  binaries:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
      - uses: mamba-org/setup-micromamba@v2
      - name: Build the static binaries, and form a cluster with them
        run: make static-check
      - name: Check that the tag is the version
        run: test "$(target/static/attache --version)" = "attache ${GITHUB_REF_NAME#v}"
      - name: Pack
        run: |
          archive="attache-${GITHUB_REF_NAME#v}-linux-x86_64.tar.gz"
          mkdir dist
          tar -czf "dist/$archive" LICENSE README.md -C target/static attache attache-check attache-control
          cd dist
          sha256sum "$archive" > SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: binaries
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Build and push the image
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker build --tag "$image" --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$image" --version
          echo "$GH_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker push "$image"
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
