//go:build cluster && long

package cluster

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

// timed runs the plugin, logs how long that took, and wants its output to match a regular expression.
func (m plugin) timed(pattern string, args ...string) string {
	m.t.Helper()
	began := time.Now()
	said := m.run(args...)
	m.t.Logf("%v took %s:\n%s", args, time.Since(began).Round(10*time.Millisecond), said)
	if !regexp.MustCompile(pattern).MatchString(said) {
		m.t.Fatalf("want %q", pattern)
	}
	return said
}

func (m plugin) expectFile(name, sum string) {
	m.t.Helper()
	expect(m.t, name, fmt.Sprintf("%x", sha256.Sum256([]byte(readFile(m.t, filepath.Join(m.dir, name))))), sum[:64])
}

// awaitNoReader waits until nothing of `backup get` is left, in the namespace or outside it.
func (ns namespace) awaitNoReader() {
	ns.t.Helper()
	eventually(ns.t, func() error {
		left := ns.kubectl("get", "jobs,pods,pvc,volumesnapshots", "--output=name") +
			kubectl(ns.t, "get", "pv,volumesnapshotcontents", "--output=jsonpath={range .items[*]}"+
				"{.spec.claimRef.namespace}{.spec.volumeSnapshotRef.namespace}/{.spec.claimRef.name}{.spec.volumeSnapshotRef.name} {end}")
		if regexp.MustCompile(`(\.batch|\.io|pod|claim|` + ns.name + `)/hawser-get-`).MatchString(left) {
			return fmt.Errorf("left: %s", left)
		}
		return nil
	})
}

func TestOnRequestAPodIsBackedUpReadAndTrimmed(t *testing.T) {
	ns := hawser(t)
	ns.cleanUpBackups()
	m := newPlugin(t)
	in := "--namespace=" + ns.name
	ns.claim(claim{name: "data", size: "256Mi"})
	ns.claim(claim{name: "wal", class: "hawser-dirs"})
	ns.apply(twoClaimPod, "app", "sleep inf", "data", "wal")
	ns.await("pod/app", ".status.phase", "Running")
	sum := ns.sh("app", `cd /data; mkdir -m 700 private; head -c 104857600 /dev/urandom >private/table; echo log >/wal/log
		ln -s /etc/passwd private/link; chown -R 999 private; chmod 4700 private/table; sync
		 sha256sum private/table`)

	m.refuses("give --target with one of the chart's backups: nas, old, small", "backup", "now", in, "data")
	said := m.timed(`(?s)data-now-\S+set-of-2\S+ +b1:\S+ +\S+ +ok.*kept until you delete them, even if`,
		"backup", "now", in, "pod/app", "--target=nas")
	wal := regexp.MustCompile(`(?m)wal-now-\S+$`).FindString(said)
	ns.sh("app", "rm -r /data/private /wal/log; sync")

	m.timed(ns.name+`/data +[12]\d\d\.\dMi +done`, "trim", in, "data")
	m.timed(ns.name+`/data .* done`, "trim", "--node", ns.get("pod/app", ".spec.nodeName"))
	m.timed(`Discarded`, "trim")
	m.refuses("has nothing to trim", "trim", in, "wal")
	m.timed(`^plugin: \S+\ncontroller: \S+ \(image .*\nnode: \S+ \(image .*pods: 2\)\noperator: \S+ \(`, "version")

	m.timed(` 104857600 .* private/table\n`, "backup", "get", in, "pvc/data", "--recursive")
	m.timed(`Left out "link"`, "backup", "get", in, "pvc/data", "/private", "--to=.")
	m.expectFile("private/table", sum)
	expect(t, "the mode", run(t, "", "stat", "--format=%a", filepath.Join(m.dir, "private/table")), "700")
	m.refuses("private exists", "backup", "get", in, "pvc/data", "private", "--to=.")
	m.timed(`files: 1`, "backup", "get", in, wal, "log", "--to=log")
	expect(t, "the log", readFile(t, filepath.Join(m.dir, "log")), "log\n")
	ns.awaitNoReader()

	drill := newNamespace(t)
	m.timed(`.`, "restore", in, "pod/app", "--to-namespace", drill.name, "--apply")
	drill.apply(twoClaimPod, "app", "sleep inf", "data", "wal")
	drill.await("pod/app", ".status.phase", "Running")
	expect(t, "the restored files", drill.sh("app", "cd /data; cat /wal/log; sha256sum private/table"), "log\n"+sum)

	// The set outlives its namespace, and is read again in a new one that allows no root.
	ns.remove("namespace/" + ns.name)
	m.refuses("kubectl create namespace "+ns.name, "backup", "get", in, "pvc/data")
	kubectl(t, "create", "namespace", ns.name)
	kubectl(t, "label", "namespace", ns.name, "pod-security.kubernetes.io/enforce=restricted")
	ns.kubectl("wait", "--for=create", "serviceaccount/default", timeoutFlag)
	m.refuses("--inherit", "backup", "get", in, "pvc/data")
	m.timed(`allows no root`, "backup", "get", in, "pvc/data", "private/table", "--to=again", "--inherit")
	m.expectFile("again", sum)
	m.timed(`(?s)data-now\S+-import-.*wal-now\S+-import-`, "backup", "import", in, "--for-class=hawser-local", "--latest")
	expectNoDenials(t)
}

func TestOnRequestARawBackupIsFetchedAsAnImage(t *testing.T) {
	ns := hawser(t)
	ns.cleanUpBackups()
	m := newPlugin(t, "backup", "--namespace", ns.name)
	ns.claim(claim{name: "disk", block: true})
	ns.start(pod{name: "app", claim: "disk", block: true})
	sum := ns.sh("app", "dd if=/dev/urandom of=/data bs=4k seek=999 count=9 conv=fsync 2>/dev/null; sha256sum /data")
	m.timed(`disk: ready`, "now", "disk", "--target=nas")
	m.refuses("raw block volume", "get", "pvc/disk")
	m.timed(`Fetched 64.0Mi`, "get", "pvc/disk", "--to=disk.img")
	m.expectFile("disk.img", sum)
	ns.awaitNoReader()
}

// The class would keep the temporary volume, so the plugin needs a temporary class too.
func TestOnRequestAReaderThatIsStoppedLeavesNothing(t *testing.T) {
	ns := hawser(t)
	ns.cleanUpBackups()
	m := newPlugin(t, "backup", "--namespace", ns.name)
	ns.apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: local.csi.hawser.io,
  parameters: {store: local}, reclaimPolicy: Retain, volumeBindingMode: WaitForFirstConsumer}`, ns.name)
	defer ns.remove("storageclass/" + ns.name)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data"})
	ns.sh("app", "echo first >/data/file; sync")
	m.timed(`data: ready`, "now", "data", "--target=nas")
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGKILL} {
		// The listing blocks on a full pipe, so the command is still running when the signal comes.
		reader, writer, err := os.Pipe()
		check(t, err)
		check(t, writer.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		_, _ = writer.Write(make([]byte, 1<<20))
		get := m.command("get", "pvc/data", "--class", ns.name)
		get.Stdout, get.Stderr = writer, os.Stderr
		check(t, get.Start())
		eventually(t, prints(`hawser-get-\S+ +Bound`, "get", "pvc", "--namespace", ns.name))
		class := ns.kubectl("get", "pvc", "--selector=app.kubernetes.io/name=hawser-get",
			"--output=jsonpath={.items[0].spec.storageClassName}")
		if signal == syscall.SIGKILL { // until then, the plugin keeps the Job past its first deadline
			time.Sleep(100 * time.Second)
			check(t, prints(`^pod/hawser-get-\S+$`, "get", "pods", "--namespace", ns.name, "--output=name",
				"--selector=app.kubernetes.io/name=hawser-get", "--field-selector=status.phase=Running")())
		}
		check(t, get.Process.Signal(signal))
		stopped := time.Now()
		reader.Close()
		writer.Close()
		if err := get.Wait(); err == nil || !strings.HasPrefix(class, "hawser-get-") {
			t.Errorf("after %v the command gave %v, with the class %s", signal, err, class)
		}
		ns.awaitNoReader()
		ns.awaitGone("storageclass/" + class)
		t.Logf("after %v, all was gone in %s", signal, time.Since(stopped).Round(time.Second))
	}
	m.timed(`.`, "verify", stored(ns, "--target=nas")[0])
}

func TestOnRequestABackupThatFailsSaysWhy(t *testing.T) {
	ns := withData(t)
	ns.sh("app", "head -c 4000000 /dev/urandom >/data/large")
	began := time.Now()
	newPlugin(t, "backup", "--namespace", ns.name).refuses("is full", "now", "data", "--target=small")
	t.Logf("it failed after %s", time.Since(began).Round(time.Second))
	eventually(t, prints(`^$`, "get", "volumesnapshots", "--namespace", ns.name, "--output=name"))
}

// The array has one address, so this test runs alone. It records neither a volume's claim nor its filesystem.
func TestOnRequestANetworkVolumeIsBackedUpAndRead(t *testing.T) {
	check(t, installFully())
	startFlex(t)
	ns := newNamespace(t)
	ns.cleanUpBackups()
	m := newPlugin(t, "backup", "--namespace", ns.name)
	ns.claim(claim{name: "data", class: "hawser-flex", size: "8Gi"})
	ns.start(pod{name: "app", claim: "data"})
	sum := ns.sh("app", "echo first >/data/file; sync; sha256sum /data/file")
	m.timed(`data: ready`, "now", "data", "--target=nas")
	m.timed(`files: 1`, "get", "pvc/data", "file", "--to=.")
	m.expectFile("file", sum)
	ns.awaitNoReader()
	volume := ns.volume("data")
	ns.remove("pod/app", "pvc/data")
	ns.awaitGone(volume) // while the array runs
}
