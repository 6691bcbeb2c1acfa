package local

import (
	"bytes"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// actingAtTheCut are writers that act once a copy has been made, and before it is checked.
type actingAtTheCut struct {
	writers
	act func()
}

func (w actingAtTheCut) Pause(work func() error) error {
	w.act()
	return work()
}

func TestATemporarySnapshotOfSmallFilesIsPackedOnlyIfNothingWrites(t *testing.T) {
	t.Parallel()
	nothing := func(*testing.T, string) func() { return func() {} }
	throughMapping := func(t *testing.T, path string) func() {
		data := mapped(t, path)
		t.Cleanup(func() { must(t, unix.Munmap(data)) })
		data[0] = 1 // the page is dirty, so that the next write need not fault
		return func() { data[0] = 0 }
	}
	for name, c := range map[string]struct {
		filesystem string
		// begin returns what sets the file's first byte to want.
		begin  func(t *testing.T, path string) func()
		want   byte
		packed bool
	}{
		"Idle":     {"xfs", nothing, 1, true},
		"InMemory": {"tmpfs", nothing, 1, false},
		"Mapped":   {"xfs", throughMapping, 0, false},
		"InFlight": {"ext4", stalledWrite, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			f := storeOn(t, c.filesystem)
			volume, paths := f.twoFiles()
			must(t, os.WriteFile(paths[0], bytes.Repeat([]byte{1}, unix.Getpagesize()), 0o600))
			harness.Shell(t, machine.Local, `cd "$1"; sync a; touch $(seq 200)`, f.file(volume))
			act, handle := sync.OnceFunc(c.begin(t, paths[0])), f.SnapshotHandle(name)
			settled := time.After(3100 * time.Millisecond) // a directory that has just changed is never packed
			t.Parallel()
			<-settled
			f.MarkTemporary(handle)
			_, err := f.CreateSnapshot(t.Context(), backends.SnapshotRequest{
				Ref: ref(handle), Volume: volume, Writers: actingAtTheCut{act: act},
			})
			must(t, err)
			stored, err := os.Stat(f.file(".hawser/snapshots/" + handle + "/0"))
			must(t, err)
			if a, _ := firstBytes(t, f.file(f.restore("directory", handle, mib))); a != c.want || stored.IsDir() == c.packed {
				t.Errorf("the snapshot has the byte %d and the mode %v", a, stored.Mode())
			}
		})
	}
}
