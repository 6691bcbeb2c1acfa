# sudo drops the usual place of Go from the PATH.
export PATH := $(PATH):/usr/local/go/bin:/usr/sbin:/sbin

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
BIN := bin
HOST_PACKAGES := util-linux mount e2fsprogs xfsprogs

.PHONY: build image run test lint bench bench-lab lab test-lab test-lab-brief manifests cluster-setup cluster-up cluster-test cluster-down test-cluster test-e2e
.PHONY: test-recovery test-tutorial test-standbys bench-standbys bench-scale
.PHONY: pods-up pods-test test-pods test-two-clusters bench-cluster test-arm64 bench-copies test-backups test-chart test-cluster-brief

# gRPC's tracing page is never served, and its templates keep the linker from dropping 3 MB of unused methods.
build:
	CGO_ENABLED=0 go build -tags grpcnotrace -trimpath -ldflags '-s -w -X github.com/hawser-csi/hawser/internal/base/version.release=$(VERSION)' \
		-o $(BIN)/ $(or $(PROGRAMS),./cmd/...)

image:
	deploy/image/build.sh $(BIN)/hawser-image.tar
	@echo "Wrote $(BIN)/hawser-image.tar. docs/tasks/install.md shows how to load it on your nodes."

run:
	@scripts/need-packages "Running the driver" $(HOST_PACKAGES)
	@$(MAKE) --no-print-directory build PROGRAMS='./cmd/hawser ./cmd/hawser-watchdog'
	bin/hawser serve $(SERVEFLAGS)

test:
	@scripts/need-packages "make test" $(HOST_PACKAGES) strace btrfs-progs acl attr util-linux-extra prometheus
	go test -timeout 20m $(TESTFLAGS) ./...

# In a user namespace the tests are not root, so those that would start this machine's programs on real mounts skip.
# The NFS package needs openat2, which Debian 12's qemu-user lacks.
test-arm64:
	@scripts/need-packages "make test-arm64" qemu-user
	CI= CGO_ENABLED=0 GOARCH=arm64 go test -trimpath -vet=off -exec 'unshare --user qemu-aarch64' $(TESTFLAGS) \
		$$(go list ./cmd/... ./internal/... ./pkg/... | grep -v /backends/nfs)

# A script is known by its first line: a shebang or, in a library, a directive for shellcheck.
SHELL_SCRIPTS = $(shell grep -rnIE --exclude-dir=.git --exclude-dir=$(BIN) '^.(!/.*\b(ba)?sh\b| shellcheck shell=)' . | sed -n 's/^\([^:]*\):1:.*/\1/p')

# deadcode lists the functions that no program reaches, and exits with 0 even when it finds some.
# The linter's cache keeps absolute paths, so one shared with another clone defeats the exclusions.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/.lint-cache
lint:
	test -z "$$(gofmt -l . | tee /dev/stderr)"
	@command -v shellcheck >/dev/null || scripts/need-packages "make lint" shellcheck
	shellcheck --external-sources --source-path=SCRIPTDIR $(SHELL_SCRIPTS)
	go vet -tags lab,cluster,pods,long ./...
	golangci-lint run
	dead=$$(go tool deadcode ./cmd/... ./deploy/...) && echo "$$dead" && test -z "$$dead"

bench:
	@scripts/need-packages "make bench" $(HOST_PACKAGES) fio rsync util-linux-extra postgresql-15
	go test ./test/bench -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 30m

bench-copies:
	@scripts/need-packages "make bench-copies" $(HOST_PACKAGES) rsync openssh-server openssh-client
	go test -p 1 ./test/mobility ./cmd/hawser-backup/internal/repository -run '^$$' -bench '$(or $(BENCH),.)' \
		-benchtime 1x -timeout 2h

test-backups:
	@scripts/need-packages "make test-backups" $(HOST_PACKAGES) acl attr util-linux-extra postgresql-15
	go test -tags long ./test/mobility -v -timeout 2h -args -storm.kills 100
	go test -tags long ./test/vendors -v -timeout 2h -run 'Long|Set|Group' -args -storm.kills 100

test-recovery: cluster-setup
	go test -tags long -timeout 1h ./internal/kube/... ./cmd/kubectl-hawser/...
	$(CLUSTER)/with-cluster.sh $(MAKE) --no-print-directory cluster-test \
		TESTFLAGS="-tags cluster,long -run 'DroppedTable|RestoredInPlace|IsRecovered|Draining|OnRequest|StatusTells'"

test-standbys: cluster-setup
	@scripts/need-packages "make test-standbys" $(HOST_PACKAGES) util-linux-extra postgresql-15
	go test -tags long -p 1 -timeout 1h ./pkg/driver/internal/standby
	go test -tags long -p 1 -timeout 1h ./test/controller ./test/mobility -run 'Standby|EmptyDisk|AbandonedPromotion'
	$(CLUSTER)/with-cluster.sh $(MAKE) --no-print-directory cluster-test \
		TESTFLAGS="-tags cluster,long -run 'PostgresOutlivesIts|RecoverStartsPostgres|NodeThatIsNotLost'"

bench-standbys:
	@scripts/need-packages "make bench-standbys" $(HOST_PACKAGES) util-linux-extra postgresql-15
	go test ./pkg/driver/internal/standby -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 1h

bench-scale: cluster-setup
	go test -tags cluster ./test/scale -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 1h

bench-lab: lab
	@scripts/need-packages "make bench-lab" postgresql-15
	go test -tags lab -p 1 ./test/lab/... -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 30m

lab:
	test/lab/scripts/build.sh

test-lab: lab
	go test -tags lab -p 2 -timeout 3h $(TESTFLAGS) ./test/lab/...

test-lab-brief: lab
	test/lab/scripts/brief.sh

CLUSTER := $(CURDIR)/test/cluster/scripts

manifests:
	go run ./deploy/abilities deploy/helm/hawser/backends.yaml >deploy/helm/hawser/abilities.yaml
	$(CLUSTER)/manifests.sh >deploy/kubernetes/hawser.yaml

cluster-setup:
	$(CLUSTER)/setup.sh

cluster-up: cluster-setup
	$(CLUSTER)/up.sh

cluster-test:
	go test -tags cluster -exec $(CLUSTER)/run.sh -count 1 -parallel 8 -timeout 50m $(TESTFLAGS) ./test/cluster

bench-cluster: cluster-setup
	$(CLUSTER)/with-cluster.sh $(MAKE) --no-print-directory cluster-test \
		TESTFLAGS="-tags cluster,long -v -run NoTest -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 2h"

cluster-down:
	$(CLUSTER)/down.sh

test-chart:
	$(CLUSTER)/chart.sh

test-cluster: cluster-setup
	$(CLUSTER)/with-cluster.sh $(MAKE) --no-print-directory cluster-test

test-cluster-brief: cluster-setup
	$(CLUSTER)/brief.sh

test-two-clusters: cluster-setup
	$(CLUSTER)/two-clusters.sh

test-tutorial: cluster-setup
	$(CLUSTER)/two-clusters.sh Tutorial

pods-up: cluster-setup lab
	$(CLUSTER)/up.sh --guests

pods-test:
	@scripts/need-packages "The test of I/O limits" fio
	go test -tags pods -exec $(CLUSTER)/run.sh -count 1 -parallel 8 -timeout 3h -v $(TESTFLAGS) ./test/cluster \
		-args -backends '$(BACKENDS)' $(if $(RESUME),-resume)

test-pods: cluster-setup lab
	$(CLUSTER)/with-cluster.sh --guests $(MAKE) --no-print-directory pods-test

test-e2e: cluster-setup
	$(CLUSTER)/e2e-all.sh $(if $(RESUME),--resume) '$(or $(BACKENDS),$(BACKEND),local)' $(GINKGOFLAGS)
