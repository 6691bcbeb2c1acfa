version: "2"
run:
  build-tags: [lab, cluster]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, forbidigo, misspell, nilnesserr, nolintlint, revive, unconvert, unparam, usestdlibvars, wastedassign]
  settings:
    errcheck:
      exclude-functions: [golang.org/x/sys/unix.Close]
    forbidigo:
      forbid: [{pattern: ^klog\.ErrorS$, msg: "use klog.FromContext, whose logger hides the call's secrets"}]
    misspell:
      ignore-rules: [targetd]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {linters: [forbidigo], path: ^pkg/driver/}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
