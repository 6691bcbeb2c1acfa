//go:build pods

package cluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// An app uses one backend, from a namespace of its own. It has the claim "data", and "disk" if it can have a raw one.
// Whatever a pod is to find there, the test knows from elsewhere than the volume.
type app struct {
	backend
	round     round
	namespace string
	passed    int // steps

	checksum string // of the payload
	synced   int    // a record that the writer has reported as synced
}

// The pods' scripts. The payload is a MiB of noise, in a file and at the start of the raw volume.
// The writer numbers its records, and ends at its first error. It prints the last number that it finds in each
// volume, and then each new one when that is synced. It rests while someone else has /tmp/lock.
const (
	writePayload = `
		head -c 1048576 /dev/urandom >/tmp/payload
		mkdir /data/sub
		dd if=/tmp/payload of=/data/sub/payload bs=1M conv=fsync 2>/dev/null
		[ ! -b /disk ] || dd if=/tmp/payload of=/disk bs=1M conv=fsync 2>/dev/null
		[ ! -b /disk ] || dd if=/dev/zero of=/disk bs=4096 seek=256 count=1 conv=fsync 2>/dev/null
		echo $(stat -c %u:%g /data/sub/payload) $(sha256sum </tmp/payload)`
	writeRecords = `
		touch /data/log
		n=$(wc -l </data/log)
		echo $n
		[ ! -b /disk ] || echo 0$(dd if=/disk bs=4096 skip=256 count=1 2>/dev/null | tr -cd 0-9)
		while :; do
			n=$((n + 1))
			until mkdir /tmp/lock 2>/dev/null; do sleep 1; done
			echo $n >>/data/log
			sync /data/log
			[ ! -b /disk ] || echo $n | dd of=/disk bs=4096 seek=256 conv=sync,fsync 2>/dev/null
			rmdir /tmp/lock
			echo $n
			sleep 5
		done`
	countRecords = `awk '$1 != NR {exit 1} END {print NR}' /data/log`
)

// A workload is a pod of the app.
type workload struct {
	name, node, script string
	prefix             string // of the names of its claims
	readOnly           bool
	noDisk             bool
	subPath            bool // it also has the directory sub at /sub
	restarts           bool
}

// create creates the pod. It has the node's network, which is far cheaper to give it in a guest.
func (a *app) create(ns namespace, w workload) {
	ns.t.Helper()
	const volume = "{name: %s, persistentVolumeClaim: {claimName: %s%[1]s, readOnly: %[3]t}},"
	volumes := fmt.Sprintf(volume, "data", w.prefix, w.readOnly)
	mounts, devices := "{name: data, mountPath: /data},", ""
	if w.subPath {
		mounts += "{name: data, mountPath: /sub, subPath: sub}"
	}
	if a.can(rawBlock) && !w.noDisk {
		volumes += fmt.Sprintf(volume, "disk", w.prefix, w.readOnly)
		devices = "{name: disk, devicePath: /disk}"
	}
	policy := "Never"
	if w.restarts {
		policy = "Always"
	}
	ns.apply(`
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  nodeSelector: {kubernetes.io/hostname: %s}
  tolerations: [{operator: Exists}]
  hostNetwork: true
  automountServiceAccountToken: false
  restartPolicy: %s
  terminationGracePeriodSeconds: 1
  securityContext: {runAsUser: 1234, runAsGroup: 1234, fsGroup: 4321}
  volumes: [%s]
  containers:
    - name: main
      image: localhost/busybox:dev
      command: [sh, -ec, %q]
      volumeMounts: [%s]
      volumeDevices: [%s]
`, w.name, w.node, policy, volumes, w.script, mounts, devices)
}

// finish runs a pod to its end, deletes it, and gives what it printed.
func (a *app) finish(ns namespace, w workload) string {
	ns.t.Helper()
	a.create(ns, w)
	ns.kubectl("wait", "pod/"+w.name, "--for=jsonpath={.status.containerStatuses[0].state.terminated}", timeoutFlag)
	out := ns.kubectl("logs", w.name)
	expect(ns.t, "the exit status after "+out, ns.get("pod/"+w.name, "..state.terminated.exitCode"), "0")
	ns.remove("pod/" + w.name)
	return out
}

func (a *app) claims() []claim {
	data := claim{name: "data", class: "hawser-" + a.name, size: fmt.Sprint(a.mebibytes, "Mi")}
	if !a.can(rawBlock) {
		return []claim{data}
	}
	return []claim{data, {name: "disk", class: data.class, size: data.size, block: true}}
}

// elsewhere gives the node on which the writer does not run, if the volumes can go there.
func (a *app) elsewhere() string {
	if a.can(moves) {
		return a.round.away
	}
	return a.round.home
}

func (a *app) write(ns namespace) {
	for _, c := range a.claims() {
		if a.static {
			describeLUN(ns, c)
		}
		ns.claim(c)
	}
	out := a.finish(ns, workload{name: "first", node: a.elsewhere(), script: writePayload})
	match := regexp.MustCompile(`^1234:4321 ([0-9a-f]{64} -)$`).FindStringSubmatch(out)
	if match == nil {
		ns.t.Fatalf("got %q, want the owner 1234:4321 and a checksum", out)
	}
	a.checksum = match[1]
}

// payloads gives a script that prints the payload's checksum from each of the paths, and what it must print.
func (a *app) payloads(paths ...string) (script, want string) {
	const checksum = "echo %s $(dd if=%[1]s bs=1M count=1 iflag=fullblock 2>/dev/null | sha256sum)\n"
	for _, path := range paths {
		if path != "/disk" || a.can(rawBlock) {
			script += fmt.Sprintf(checksum, path)
			want += path + " " + a.checksum + "\n"
		}
	}
	return script, strings.TrimSpace(want)
}

func (a *app) startWriter(ns namespace) {
	a.create(ns, workload{name: "writer", node: a.round.home, script: writeRecords, subPath: true, restarts: true})
	ns.await("pod/writer", ".status.phase", "Running")
	a.expectWriting(ns, 0)
}

// lastSynced gives the last record that the writer has reported, or 0.
func lastSynced(ns namespace) (n int, err error) {
	out, err := try("", "kubectl", "--namespace", ns.name, "logs", "writer", "--tail=1")
	if err == nil && out != "" {
		n, err = strconv.Atoi(out)
	}
	return n, err
}

// noteProgress notes how much must not be lost from now on.
func (a *app) noteProgress(ns namespace) {
	ns.t.Helper()
	eventually(ns.t, func() (err error) {
		a.synced, err = lastSynced(ns)
		return err
	})
}

// expectWriting checks that the writer goes on from now, and that the volumes hold all that it has reported.
func (a *app) expectWriting(ns namespace, restarts int) {
	ns.t.Helper()
	a.noteProgress(ns)
	eventually(ns.t, func() error {
		n, err := lastSynced(ns)
		if err == nil && n <= a.synced {
			return fmt.Errorf("the writer stopped at record %d", n)
		}
		a.synced = max(a.synced, n)
		return err
	})
	script, want := a.payloads("/data/sub/payload", "/sub/payload", "/disk")
	lines := strings.Split(ns.sh("writer", countRecords+"\n"+script), "\n")
	expect(ns.t, "the checksums", strings.Join(lines[1:], "\n"), want)
	if records := number(ns.t, lines[0]); records < a.synced {
		ns.t.Fatalf("the log has %d records, but %d were synced", records, a.synced)
	}
	expect(ns.t, "the writer's restarts", ns.get("pod/writer", "..restartCount"), fmt.Sprint(restarts))
}

func (a *app) readOnly(ns namespace) {
	a.create(ns, workload{name: "reader", node: a.round.home, script: "sleep inf", readOnly: true})
	ns.await("pod/reader", ".status.phase", "Running")
	const write, refusal = "touch %s/new 2>&1 | grep -o 'Read-only file system'", "Read-only file system"
	script, want := a.payloads("/data/sub/payload", "/disk")
	expect(ns.t, "the reader's view", ns.sh("reader", script+fmt.Sprintf(write, "/data")), want+"\n"+refusal)
	// The runtime makes the container's mount read-only by itself, so try the driver's mount too.
	target := "/var/lib/kubelet/pods/" + ns.get("pod/reader", ".metadata.uid") + "/volumes/kubernetes.io~csi/*/mount"
	onNode(ns.t, a.round.home, "cd "+target+"; LC_ALL=C "+fmt.Sprintf(write, "."))
	if a.can(rawBlock) {
		expect(ns.t, "the raw volume's read-only flag", ns.sh("reader", "blockdev --getro /disk"), "1")
	}
	ns.remove("pod/reader")
	a.expectWriting(ns, 0)
}

// sizes gives the MiB that the writer sees in each claim.
func (a *app) sizes(ns namespace) (sizes []int) {
	ns.t.Helper()
	for size := range strings.FieldsSeq(ns.sh("writer", `df -Pm /data | awk 'NR == 2 {print $2}'
		[ ! -b /disk ] || echo $(($(blockdev --getsize64 /disk) >> 20))`)) {
		sizes = append(sizes, number(ns.t, size))
	}
	return sizes
}

func (a *app) grow(ns namespace) {
	if a.can(grows) {
		before, added := a.sizes(ns), a.mebibytes
		a.mebibytes += added
		for _, c := range a.claims() {
			ns.kubectl("patch", "pvc/"+c.name, `--patch={"spec":{"resources":{"requests":{"storage":"`+c.size+`"}}}}`)
		}
		for _, c := range a.claims() { // The API server has put the size into its own form.
			size := ns.get("pvc/"+c.name, ".spec.resources.requests.storage")
			ns.await("pvc/"+c.name, ".status.capacity.storage", size)
		}
		for i, after := range a.sizes(ns) {
			if a.can(ownSize) && after-before[i] < added*8/10 {
				ns.t.Errorf("%s grew by %d MiB, want about %d", a.claims()[i].name, after-before[i], added)
			}
		}
	}
	a.expectWriting(ns, 0)
}

func (a *app) restore(ns namespace) {
	if a.can(snapshots) {
		// NFS refuses to copy what keeps changing, so there the writer rests meanwhile.
		if !a.can(ownSize) {
			ns.sh("writer", "until mkdir /tmp/lock 2>/dev/null; do sleep 1; done")
		}
		for _, c := range a.claims() {
			ns.apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s},
				spec: {source: {persistentVolumeClaimName: %[1]s}}}`, c.name)
		}
		ns.await("volumesnapshot/data", ".status.readyToUse", "true")
		ns.sh("writer", "touch /data/later; sync /data")
		if !a.can(ownSize) {
			ns.sh("writer", "rmdir /tmp/lock")
		}
		for _, c := range a.claims() {
			ns.await("volumesnapshot/"+c.name, ".status.readyToUse", "true")
			c.source = "{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + c.name + "}"
			c.name = "restored-" + c.name
			ns.claim(c)
		}
		script, want := a.payloads("/data/sub/payload", "/disk")
		script += fmt.Sprintf("[ $(%s) -ge %d ] || echo records are missing\n", countRecords, a.synced)
		script += "[ ! -e /data/later ] || echo a later file is there\n"
		script += "echo spoilt >/data/sub/payload; [ ! -b /disk ] || echo spoilt >/disk; sync /data/sub/payload"
		restored := workload{name: "restored", node: a.round.home, prefix: "restored-", script: script}
		expect(ns.t, "the restored volumes", a.finish(ns, restored), want)
	}
	a.expectWriting(ns, 0)
}

// comeBack checks what the writer found when it started again, since it then covers its tracks on the raw volume.
func (a *app) comeBack(ns namespace) {
	ns.await("pod/writer", ".status.containerStatuses[0].restartCount", "1")
	var found []string
	eventually(ns.t, func() error {
		out, err := try("", "kubectl", "--namespace", ns.name, "logs", "writer")
		if found = strings.Fields(out); err == nil && len(found) <= len(a.claims()) {
			return fmt.Errorf("the writer has printed only %q", out)
		}
		return err
	})
	for i, c := range a.claims() {
		if last := number(ns.t, found[i]); last < a.synced {
			ns.t.Errorf("the last record in %s is %d, but %d were synced", c.name, last, a.synced)
		}
	}
	a.expectWriting(ns, 1)
}

// narrow uses the volume through a second PersistentVolume, whose subPath is the driver's work and not kubelet's.
func (a *app) narrow(ns namespace) {
	ns.remove("pod/writer")
	pv := ns.volume("data")
	attributes := map[string]string{}
	check(ns.t, json.Unmarshal([]byte(ns.get(pv, ".spec.csi.volumeAttributes")), &attributes))
	attributes["subPath"] = "sub"
	encoded, err := json.Marshal(attributes)
	check(ns.t, err)
	c := claim{name: "narrow-data", class: "existing"}
	describeVolume(ns, c, fmt.Sprintf("{driver: %s, volumeHandle: %q, fsType: %q, volumeAttributes: %s}",
		ns.get(pv, ".spec.csi.driver"), ns.get(pv, ".spec.csi.volumeHandle"), ns.get(pv, ".spec.csi.fsType"), encoded))
	ns.claim(c)
	script, want := a.payloads("/data/payload")
	out := a.finish(ns, workload{name: "narrow", node: a.elsewhere(), prefix: "narrow-", noDisk: true,
		script: script + "ls -A /data"})
	expect(ns.t, "the directory", out, want+"\npayload")
}

// describeVolume makes the PersistentVolume for a claim. Its class exists only to match them.
func describeVolume(ns namespace, c claim, csi string) {
	ns.t.Helper()
	ns.apply(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s-%[2]s, labels: {namespace: %[1]s}}
spec:
  storageClassName: %[3]s
  claimRef: {namespace: %[1]s, name: %[2]s}
  accessModes: [ReadWriteOnce]
  volumeMode: %[4]s
  capacity: {storage: %[5]s}
  csi: %[6]s
`, ns.name, c.name, c.class, c.mode(), cmp.Or(c.size, "64Mi"), csi)
}

func (a *app) remove(ns namespace) {
	ns.remove("pods", "--all")
	// Kubernetes does not know that a described volume is a dynamic one too, and would delete that while it is
	// attached. And the stand-in for the attacher does not keep a PersistentVolume until its attachment has gone.
	eventually(ns.t, func() error {
		attached, err := try("", "kubectl", "get", "volumeattachments")
		if strings.Contains(attached, ns.name) {
			return fmt.Errorf("still attached:\n%s", attached)
		}
		return err
	})
	ns.removeClaims()
}

func (ns namespace) removeClaims() {
	ns.remove("volumesnapshots,persistentvolumeclaims", "--all")
	ns.remove("persistentvolumes", "--selector=namespace="+ns.name)
}
