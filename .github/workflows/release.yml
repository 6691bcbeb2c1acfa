# A tag such as v1.2.3 publishes the image for both architectures, the chart, and the kubectl plugin.
# They go to the repository's own packages and releases, with the workflow's own token.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      REGISTRY: ghcr.io
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod, cache: false}
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v4
        with: {platforms: arm64}
      - uses: docker/setup-buildx-action@v4

      - name: Name the release
        run: |
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "IMAGE=$REGISTRY/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"

      - name: Build the chart and the plugin
        run: scripts/release-files "$VERSION" "$IMAGE" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" bin/release

      # The label links the image to this repository.
      - name: Push the image and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --build-arg "VERSION=$VERSION" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --tag "$IMAGE:$VERSION" --push .
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
          helm push "bin/release/hawser-$VERSION.tgz" "oci://$IMAGE/charts"

      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: |
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes \
            "--prerelease=$PRERELEASE" bin/release/*
