# A tag such as v1.2.3 publishes the image for both architectures, the chart, and the kubectl plugin.
# The repository needs the variable IMAGE, such as registry.example/team/hawser, and the two secrets below.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod, cache: false}
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v4
        with: {platforms: arm64}
      - uses: docker/setup-buildx-action@v4

      - name: Build the chart and the plugin
        run: scripts/release-files "${GITHUB_REF_NAME#v}" "$IMAGE" bin/release

      - name: Build and push the image
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_PASSWORD"
          docker buildx build --platform linux/amd64,linux/arm64 --build-arg "VERSION=${GITHUB_REF_NAME#v}" \
            --tag "$IMAGE:${GITHUB_REF_NAME#v}" --push .

      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: |
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes \
            "--prerelease=$PRERELEASE" bin/release/*
