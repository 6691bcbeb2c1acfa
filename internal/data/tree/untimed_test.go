package tree

import (
	"errors"
	"math"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// tmpfs stands in for an unknown filesystem, since a write through a mapping leaves its change times alone.
func TestAPassDoesNotTrustTheTimesOfAnUnknownFilesystem(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	delete(knownFilesystems, unix.TMPFS_MAGIC)
	defer func() { knownFilesystems[unix.TMPFS_MAGIC] = neverShown }()
	dir := t.TempDir()
	must(unix.Mount("", dir, "tmpfs", 0, ""))
	defer func() { must(unix.Unmount(dir, 0)) }()
	top, err := OpenDir(dir)
	must(err)
	defer top.Close()
	must(os.WriteFile(dir+"/from", []byte{0}, 0o600))
	file, err := os.OpenFile(dir+"/from", os.O_RDWR, 0)
	must(err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(err)
	defer func() { must(unix.Munmap(mapped)) }()

	if _, err := top.SendInUse(t.Context(), "missing", nil); !errors.Is(err, ErrHidesWrites) {
		t.Errorf("a single read, which only times would prove, got %v", err)
	}
	replica := &Replica{From: "from", To: "to"}
	for _, write := range []bool{true, true, false} {
		if write {
			mapped[0]++
		}
		result, err := replica.Pass(t.Context(), top, PassTimes{Clock: math.MaxInt64, Landed: math.MaxInt64})
		must(err)
		if copied, _ := os.ReadFile(dir + "/to"); result.Changed != write || string(copied) != string(mapped) {
			t.Errorf("the copy has %v of %v, and whether the pass found a change is %t", copied, mapped, result.Changed)
		}
	}
}
