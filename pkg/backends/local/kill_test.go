package local

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/harness"
)

// trap stops whoever next opens a file, by holding a lease on it.
func trap(t *testing.T, path string) (await, release func()) {
	t.Helper()
	file, err := os.Open(path)
	must(t, err)
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	must(t, err)
	await = func() {
		harness.Eventually(t, func() error {
			if lease, err := unix.FcntlInt(file.Fd(), unix.F_GETLEASE, 0); err != nil || lease == unix.F_WRLCK {
				return errors.Join(errors.New("nobody has opened "+path), err)
			}
			return nil
		})
	}
	return await, func() { must(t, file.Close()) }
}

func TestCopyThatWasKilledNeverShowsAndIsRedone(t *testing.T) {
	store := filepath.Join(harness.Dir(t), "disk")
	d := harness.Start(t, harness.Setup{
		Config: "stores: {disk: {backend: local, path: " + store + "}}", Parameters: map[string]string{"layout": "directory"},
	})
	source := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	source.Write(t, "whole")
	await, release := trap(t, source.DataPath())

	claim := harness.Claim{Name: "clone", FromVolume: source.Volume.ID}
	killed := make(chan error)
	go func() {
		_, err := d.Create(harness.Once(t.Context()), claim)
		killed <- err
	}()
	await()
	d.Node.Kill(t)
	if err := <-killed; err == nil {
		t.Error("the clone was made without its file")
	}
	release()
	wantEntries := func(pattern string, want int) {
		t.Helper()
		if found, err := filepath.Glob(filepath.Join(store, pattern)); len(found) != want || err != nil {
			t.Errorf("%s: got %q, error %v; want %d", pattern, found, err, want)
		}
	}
	wantEntries("vol-*", 1)
	wantEntries(".hawser/work/*", 1)

	d.Node.Start(t)
	d.Volume(t, claim).Mount(t, d.Node).Want(t, "whole")
	wantEntries(".hawser/work/*", 0)
}
