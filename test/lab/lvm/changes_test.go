//go:build lab

package lvm_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/test/harness"
)

// heldRoot prints the block of a pool's metadata snapshot, or a dash.
const heldRoot = `dmsetup status "$1" | cut -d' ' -f7`

func TestBackupsReadWhatChangedAndTheirBaseYields(t *testing.T) {
	const pool, size = "lab-snug-tpool", 24 * harness.MiB
	s := setup(t)
	node, dir := s.Nodes[0].Machine, harness.Dir(t)
	harness.BackupBinary(t)
	harness.Shell(t, node, noUdev+`lvcreate -q -L 52M -T lab/snug
		mkdir -p "$1/nas" "$1/secret"; echo word >"$1/secret/passphrase"`, dir)
	s.Config = config("snug") + fmt.Sprintf("backups: {nas: {path: %s/nas, secretDir: %[1]s/secret}}", dir)
	metrics := node.Addr() + ":9808"
	s.Nodes[0].Args = []string{"--http-endpoint", metrics}
	d := harness.Start(t, s)
	claim := harness.Claim{Block: true, Size: size}
	pod := d.Volume(t, claim).Mount(t, d.Node)
	var total int
	backUp := func(sent int) string {
		t.Helper()
		taken, err := pod.Volume.BackUp(t.Context(), "", "nas")
		harness.Must(t, err)
		total += sent
		want := fmt.Sprintf(`hawser_copied_bytes_total{store="thin"} %g`, float64(total))
		if page := harness.Metrics(t, metrics); !strings.Contains(page, want) {
			t.Fatalf("want %s in\n%s", want, page)
		}
		return taken.GetSnapshotId()
	}
	data := harness.Pattern("data", size)
	harness.Must(t, node.WriteAt(pod.Path, 0, data[:8*harness.MiB]))
	backUp(8 * harness.MiB)

	harness.Shell(t, node, `dmsetup message "$1" 0 reserve_metadata_snap`, pool)
	backUp(size) // another program has the only metadata snapshot
	harness.Shell(t, node, `dmsetup message "$1" 0 release_metadata_snap`, pool)

	// Blocks change, go and come.
	want := make([]byte, size)
	copy(want, data[:8*harness.MiB])
	clear(want[2*harness.MiB:][:256*harness.KiB])
	harness.Must(t, node.Discard(pod.Path, 2*harness.MiB, 256*harness.KiB))
	for _, offset := range []int64{5000, 20*harness.MiB + 5000} {
		copy(want[offset:], "new")
		harness.Must(t, node.WriteAt(pod.Path, offset, []byte("new")))
	}
	claim.FromSnapshot = backUp(3 * harness.MiB)
	if root := harness.Shell(t, node, heldRoot, pool); root != "-" {
		t.Errorf("the metadata snapshot stays at block %s", root)
	}
	restored := d.Volume(t, claim).Mount(t, d.Node)
	harness.WantData(t, node, restored.Path, 0, want)

	// The pool has room for both volumes, and not for the base as well.
	harness.Shell(t, node, `lvs --noheadings -o lv_name lab | grep hawser-snap`)
	harness.Must(t, node.WriteAt(restored.Path, 0, data))
	harness.Must(t, node.WriteAt(pod.Path, 0, data))
}

func TestAKilledListingReleasesThePoolsMetadata(t *testing.T) {
	const pool = "lab-pool-tpool"
	s := setup(t)
	node, dir := s.Nodes[0].Machine, harness.Dir(t)+"/bin"
	harness.Must(t, node.MkdirAll(dir))
	const hangOnce = `#!/bin/sh
		[ "$1" = -V ] || ! mkdir "$0.once" || exec sleep 600
		exec /usr/sbin/thin_delta "$@"`
	harness.Must(t, node.WriteFile(dir+"/thin_delta", []byte(hangOnce), 0o755))
	s.Nodes[0].Env = []string{"PATH=" + dir + ":/usr/sbin:/usr/bin"}
	d := harness.Start(t, s)
	pod := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	pod.Write(t, "old")
	base, err := pod.Volume.Snapshot(t.Context(), "")
	harness.Must(t, err)
	_, err = pod.Volume.Expand(t.Context(), 2*s.Size)
	harness.Must(t, err)
	pod.Unmount(t)
	pod = pod.Volume.Mount(t, d.Node)
	harness.Must(t, node.WriteAt(pod.Path, s.Size, []byte("past the old end")))
	grown, err := pod.Volume.Snapshot(t.Context(), "")
	harness.Must(t, err)
	request := &csi.GetMetadataDeltaRequest{
		BaseSnapshotId: base.GetSnapshotId(), TargetSnapshotId: grown.GetSnapshotId(),
	}

	_, err = d.Controller.GetMetadataDelta(t.Context(), request)
	harness.Must(t, err)
	until := func(script string, args ...string) {
		t.Helper()
		harness.Eventually(t, func() error { _, err := node.Shell(script, args...); return err })
	}
	until(`test -d "$1/thin_delta.once"`, dir)
	d.Node.Kill(t)
	harness.Shell(t, node, heldRoot+` | grep '[0-9]'`, pool)
	d.Node.Start(t)
	until(heldRoot+` | grep -x -e -`, pool)

	stream, err := d.Controller.GetMetadataDelta(t.Context(), request)
	harness.Must(t, err)
	reply, err := stream.Recv()
	harness.Must(t, err)
	if got := reply.GetBlockMetadata(); len(got) != 1 || got[0].GetByteOffset() != s.Size ||
		got[0].GetSizeBytes() != 64*harness.KiB {
		t.Errorf("the changes are %v, want one chunk at %d", got, s.Size)
	}
}
