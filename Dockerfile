ARG GO_IMAGE=docker.io/library/golang:1.26-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

# The programs that the backends run. Of ceph-common, the CephFS and object gateway tools
# and the Unicode library that only they and xfs_scrub load are a quarter of the image, so they go.
# So does start-statd: a statd that mount.nfs started in the pod would end with it, and NFS 3's locks too.
FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
      ca-certificates ceph-common cryptsetup-bin e2fsprogs kmod lvm2 mount netbase nfs-common \
      thin-provisioning-tools xfsprogs \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
      /usr/bin/radosgw-admin /usr/bin/cephfs-* /usr/bin/ceph-syn /usr/sbin/xfs_scrub* /usr/lib/*/libicu* \
      /usr/sbin/start-statd

FROM --platform=$BUILDPLATFORM ${GO_IMAGE} AS build
ARG TARGETARCH
ARG VERSION=0.1.0
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/go-build --mount=type=cache,target=/go/pkg/mod \
    CGO_ENABLED=0 GOARCH=${TARGETARCH} go build -trimpath \
      -ldflags="-s -w -X github.com/hawser-csi/hawser/internal/base/version.release=${VERSION}" -o /programs/ \
      ./cmd/hawser ./cmd/hawser-failover

FROM runtime
LABEL org.opencontainers.image.title=Hawser \
      org.opencontainers.image.source=https://github.com/hawser-csi/hawser \
      org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /programs/ /usr/local/bin/
ENTRYPOINT ["hawser"]
