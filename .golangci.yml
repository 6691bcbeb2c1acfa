version: "2"
run:
  build-tags: [lab, cluster, pods, long]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, forbidigo, misspell,
    nilnesserr, nolintlint, revive, unconvert, unparam, usestdlibvars, wastedassign]
  settings:
    # Imports point one way, as docs/internals/architecture.md shows. A final $ matches that package alone.
    depguard:
      rules:
        plumbing:
          files: ["**/internal/base/**", "**/internal/linux/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg}
            - {pkg: github.com/hawser-csi/hawser/cmd}
        base:
          files: ["**/internal/base/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/internal/linux}
        mounter:
          files: ["**/pkg/mounter/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/backends}
            - {pkg: github.com/hawser-csi/hawser/pkg/driver}
        adapters:
          files: ["**/pkg/backends/**", "**/pkg/internal/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver}
            - {pkg: github.com/container-storage-interface}
            - {pkg: google.golang.org/grpc}
        contract:
          files: ["**/pkg/backends/*.go", "**/pkg/backends/params/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/internal}
            - {pkg: github.com/hawser-csi/hawser/pkg/mounter}
        no-adapter:
          files: ["**/pkg/backends/internal/**", "**/pkg/driver/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/all}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/flocker}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/iscsi}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/local}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/lvm}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/nfs}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/portworx}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/rbd}
            - {pkg: github.com/hawser-csi/hawser/pkg/backends/scaleio}
        data:
          files: ["**/internal/data/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg}
            - {pkg: github.com/hawser-csi/hawser/cmd}
        below-the-server:
          files: ["**/pkg/driver/internal/**", "!**/pkg/driver/internal/server/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/server}
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/route}
        no-csi:
          files: ["**/pkg/driver/internal/**", "!**/pkg/driver/internal/server/**", "!**/pkg/driver/internal/route/**", "!$test"]
          deny:
            - {pkg: github.com/container-storage-interface}
        no-grpc:
          files: ["**/pkg/driver/internal/**", "!**/pkg/driver/internal/server/**", "!**/pkg/driver/internal/route/**", "!**/pkg/driver/internal/peers/**", "!$test"]
          deny:
            - {pkg: google.golang.org/grpc}
        node-and-catalog:
          files: ["**/pkg/driver/internal/node/**", "**/pkg/driver/internal/catalog/**", "**/pkg/driver/internal/keys/**", "**/pkg/driver/internal/operation/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/node}
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/catalog}
        jobs-and-peers:
          files: ["**/pkg/driver/internal/node/**", "**/pkg/driver/internal/catalog/**", "**/pkg/driver/internal/keys/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/jobs}
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/peers}
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/backups}
        below-admin:
          files: ["**/pkg/driver/internal/**", "!**/pkg/driver/internal/server/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/admin}
        below-copies:
          files: ["**/pkg/driver/internal/**", "!**/pkg/driver/internal/server/**", "!**/pkg/driver/internal/route/**", "!**/pkg/driver/internal/admin/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg/driver/internal/copies}
        backup-library:
          files: ["!**/cmd/hawser-backup/**"]
          deny:
            - {pkg: github.com/kopia}
        operation:
          files: ["**/pkg/driver/internal/operation/**", "!$test"]
          deny:
            - {pkg: github.com/hawser-csi/hawser/pkg}
    errcheck:
      exclude-functions: [golang.org/x/sys/unix.Close]
    forbidigo:
      forbid: [{pattern: ^klog\.ErrorS$, msg: "use klog.FromContext, whose logger hides the call's secrets"}]
    misspell:
      ignore-rules: [targetd]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {linters: [forbidigo], path: ^(pkg/driver|cmd/hawser-operator)/}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
