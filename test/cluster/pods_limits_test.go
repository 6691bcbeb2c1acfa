//go:build pods

package cluster

import (
	"encoding/json"
	"math"
	"strings"
	"testing"
)

// The limits of testdata/stores/limits.yaml. They are far below what a starved guest can do.
const iopsLimit, kibibyteLimit = 40, 2048

// limits runs fio in a pod, and again after each restart that could lose its limits.
func limits(t *testing.T) {
	const node = "node1"
	run(t, "", "scripts/fio.sh", node)
	givePodsCgroups(t, node, "true")
	t.Cleanup(func() { givePodsCgroups(t, node, "false") })
	t.Cleanup(func() { uninstall(t, "helm", "uninstall", "--namespace=kube-system", "hawser") })
	run(t, "", "scripts/install-stores.sh", "limits")

	ns := newNamespace(t)
	ns.claim(claim{name: "data", class: "hawser-limited"})
	ns.apply(`
apiVersion: v1
kind: Pod
metadata: {name: fio}
spec:
  nodeSelector: {kubernetes.io/hostname: %s}
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
    - name: main
      image: localhost/fio:dev
      command: [sh, -c, "mkfifo /tmp/stop; cat /tmp/stop"]
      volumeMounts: [{name: data, mountPath: /data}]
`, node)
	ns.await("pod/fio", ".status.phase", "Running")
	ns.sh("fio", "dd if=/dev/zero of=/data/file bs=1M count=16 conv=fsync")
	expectLimits(ns, "at first")

	ns.sh("fio", "(sleep 2; : >/tmp/stop) >/dev/null 2>&1 &")
	ns.await("pod/fio", ".status.containerStatuses[0].restartCount", "1")
	ns.kubectl("wait", "pod/fio", "--for=condition=Ready", timeoutFlag)
	expectLimits(ns, "after the container's restart")

	restartDriver("node")(t)
	expectLimits(ns, "after the driver's restart")

	ns.remove("pod/fio")
	ns.removeClaims()
	servers{}.expectNothingLeft(t)
}

func givePodsCgroups(t *testing.T, node, enabled string) {
	onNode(t, node, `sed -i 's/^cgroupsPerQOS:.*/cgroupsPerQOS: `+enabled+`/' /etc/node/kubelet.yaml`)
	run(t, "", "scripts/restart-kubelet.sh", node)
}

type fioRates struct {
	IOPS      float64 `json:"iops"`
	Kibibytes float64 `json:"bw"`
}

// fio reads and writes at once, since each has a limit of its own.
func fio(ns namespace, blockSize string) (read, write fioRates) {
	ns.t.Helper()
	out := ns.sh("fio", `fio --output-format=json --filename=/data/file --direct=1 --ioengine=libaio --iodepth=4 \
		--time_based --ramp_time=3 --runtime=15 --bs=`+blockSize+` --name=read --rw=randread --name=write --rw=randwrite`)
	var report struct {
		Jobs [2]struct{ Read, Write fioRates }
	}
	check(ns.t, json.NewDecoder(strings.NewReader(out)).Decode(&report))
	return report.Jobs[0].Read, report.Jobs[1].Write
}

func expectLimits(ns namespace, when string) {
	ns.t.Helper()
	within := func(unit string, read, write, limit float64) {
		ns.t.Helper()
		ns.t.Logf("%s: reads %.1f and writes %.1f %s, of %.0f", when, read, write, unit, limit)
		if max(math.Abs(read-limit), math.Abs(write-limit)) > limit/10 {
			ns.t.Error("that is more than 10% from the limit")
		}
	}
	read, write := fio(ns, "4k")
	within("IOPS", read.IOPS, write.IOPS, iopsLimit)
	read, write = fio(ns, "128k")
	within("KiB/s", read.Kibibytes, write.Kibibytes, kibibyteLimit)
}
