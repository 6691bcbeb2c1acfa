package local

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/pathstore"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestVolumesOfAnotherProcessAreCounted(t *testing.T) {
	keys := map[string]string{"path": mountDisk(t, "ext4")}
	server, check := openAt(t, "node1", keys), openAt(t, "node1", keys)
	server.image(mib)
	theirs := check.image(300 * mib)
	_, err := server.Create(t.Context(), server.request("image", 300*mib))
	wantFault(t, err, backends.ErrNoSpace)
	must(t, check.Delete(t.Context(), ref(theirs)))
	server.image(300 * mib)
}

// BenchmarkAdmission times a create with its delete, and a report of capacity, beside volumes of 1 MiB.
// In the tight case the volumes are full, and the free space is less than their sizes.
func BenchmarkAdmission(b *testing.B) {
	for _, c := range []struct {
		volumes int
		tight   bool
	}{{1, false}, {1000, false}, {1000, true}} {
		b.Run(fmt.Sprintf("volumes=%d/tight=%t", c.volumes, c.tight), func(b *testing.B) {
			dir := filepath.Join(harness.Dir(b), "disk")
			harness.Shell(b, machine.Local, `mkdir "$1"; truncate -s 1200M "$1.img"; mkfs.xfs -q "$1.img"; mount -o loop "$1.img" "$1"`, dir)
			b.Cleanup(func() { must(b, machine.Local.Unmount(dir)) })
			s := openPath(backends.Env{Node: "n", Dir: dir + "-state"}, params.New(map[string]string{"path": dir}), new(pathstore.Ledger))
			create := func(b *testing.B) backends.Ref {
				request := fixture{store: s}.request("image", mib)
				_, err := s.Create(b.Context(), request)
				must(b, err)
				return request.Ref
			}
			for range c.volumes {
				create(b)
			}
			if c.tight {
				harness.Shell(b, machine.Local, `for image in "$1"/vol-*; do fallocate -l 1M "$image"; done`, dir)
			}
			b.Run("create", func(b *testing.B) {
				for b.Loop() {
					must(b, s.Delete(b.Context(), create(b)))
				}
			})
			b.Run("capacity", func(b *testing.B) {
				for b.Loop() {
					_, err := s.Available(b.Context(), nil, nil)
					must(b, err)
				}
			})
		})
	}
}

func TestBlocksSharedThroughADeletedCloneAreNotPromisedTwice(t *testing.T) {
	f := openAt(t, "node1", map[string]string{"path": mountDisk(t, "xfs")})
	original := f.image(100 * mib)
	harness.Shell(t, machine.Local, `dd if=/dev/zero of="$1" bs=1M count=100 conv=notrunc,fsync`, f.file(original))
	before := f.available()
	clone := f.request("image", 100*mib)
	clone.Origin.Volume = original
	_, err := f.snapshot(f.create(clone), writers{})
	must(t, err)
	must(t, f.Delete(t.Context(), clone.Ref))
	if cost := before - f.available(); cost < 99*mib || cost > 102*mib {
		t.Errorf("a snapshot that holds all of the original's 100 MiB costs %d bytes", cost)
	}
}

func TestAGrowthThatIsAServersFirstCallCountsTheWholeVolume(t *testing.T) {
	keys := map[string]string{"path": mountDisk(t, "ext4")}
	volume := openAt(t, "node1", keys).image(300 * mib)
	_, err := openAt(t, "node1", keys).Expand(t.Context(), ref(volume), 600*mib)
	wantFault(t, err, backends.ErrNoSpace)
}

func TestAGrowthThatWasCutShortIsCountedOnceItIsRepeated(t *testing.T) {
	f := openAt(t, "node1", map[string]string{"path": mountDisk(t, "ext4")})
	volume := f.image(mib)
	must(t, os.Truncate(f.file(volume), 300*mib)) // the kill came before the record was written
	_, err := f.Expand(t.Context(), ref(volume), 300*mib)
	must(t, err)
	_, err = f.Create(t.Context(), f.request("image", 300*mib))
	wantFault(t, err, backends.ErrNoSpace)
}

// kubelet makes every store's directory on every node, also where the store's own disk is missing.
func TestTheReserveOfAStoreThatIsNotOnThisDiskTakesNoRoom(t *testing.T) {
	disk, ledger := mountDisk(t, "ext4"), new(pathstore.Ledger)
	open := func(name string, keys map[string]string) store {
		keys["path"] = filepath.Join(disk, name)
		must(t, os.Mkdir(keys["path"], 0o700))
		return openPath(backends.Env{Store: name, Node: "node1", Dir: filepath.Join(harness.Dir(t), name)},
			params.New(keys), ledger)
	}
	open("nvme", map[string]string{"reserve": "1Ti"})
	room, err := open("root", map[string]string{}).Available(t.Context(), params.New(nil), nil)
	if err != nil || room < 400*mib {
		t.Errorf("an empty disk of 512 MiB has room for %d bytes: %v", room, err)
	}
}

// A snapshot is admitted while its volume is frozen, so the pause must not grow with the snapshots in the store.
func TestOlderSnapshotsAreNotReadToFindTheRoom(t *testing.T) {
	f := openAt(t, "node1", map[string]string{"path": mountDisk(t, "xfs")})
	volume, full := f.image(10*mib), f.image(300*mib) // more is promised than will be free
	harness.Shell(t, machine.Local, `fallocate --length 300M "$1"`, f.file(full))
	take := func(offset int64) string {
		write(t, f.file(volume), offset, "data")
		snapshot, err := f.snapshot(volume, writers{})
		must(t, err)
		return snapshot
	}
	older := take(0)
	take(mib)
	opens, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	must(t, err)
	defer unix.Close(opens)
	_, err = unix.InotifyAddWatch(opens, f.file(".hawser/snapshots/"+older+"/0"), unix.IN_OPEN)
	must(t, err)

	take(2 * mib)
	f.available()
	f.image(mib)
	if _, err := unix.Read(opens, make([]byte, 4096)); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("the older snapshot was opened (%v)", err)
	}
}

func TestBlocksThatOnlyAnOlderSnapshotHoldsAreCountedExactly(t *testing.T) {
	f := openAt(t, "node1", map[string]string{"path": mountDisk(t, "xfs")})
	original := f.image(50 * mib)
	fill := func() {
		harness.Shell(t, machine.Local, `dd if=/dev/zero of="$1" bs=1M count=50 conv=notrunc,fsync`, f.file(original))
	}
	fill()
	older, err := f.snapshot(original, writers{})
	must(t, err)
	fill()
	_, err = f.snapshot(original, writers{})
	must(t, err)

	before, restore := f.available(), f.request("image", 50*mib)
	restore.Origin.Snapshot = older
	restored := f.create(restore)
	if cost := before - f.available(); cost < 49*mib || cost > 52*mib {
		t.Errorf("a restored volume of 50 MiB costs %d bytes", cost)
	}
	f.image((f.available()/mib - 5) * mib)
	if _, err := f.snapshot(restored, writers{}); err != nil {
		t.Errorf("a snapshot of blocks that another snapshot holds needs no room: %v", err)
	}
}
