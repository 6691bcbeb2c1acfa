package lvm

import (
	"cmp"
	"context"
	"os"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const stampTag tag = ourTags + "stamp"

func (s *store) Followed(ctx context.Context, handle string) (backends.Followed, error) {
	in, err := s.readInventory(ctx)
	if err != nil {
		return backends.Followed{}, err
	}
	v, err := in.volume(handle)
	found := backends.Followed{Size: v.Size, SectorSize: s.sectorSize.Load(), Format: v.format(), Stamp: v.tag(stampTag)}
	if err == nil && found.SectorSize == 0 {
		found.SectorSize, err = change(ctx, s, func(in inventory) (uint32, error) { return in.sectorSizeOf(ctx, v) })
	}
	return found, err
}

// sectorSizeOf returns the size that all volumes of the pool have. It needs the changeSlot.
func (in inventory) sectorSizeOf(ctx context.Context, v volume) (size uint32, err error) {
	if size = in.sectorSize.Load(); size != 0 {
		return size, nil
	}
	inactive := v.device() == ""
	if inactive {
		if err := in.activate(ctx, v.Name); err != nil {
			return 0, err
		}
	}
	if size = uint32(sysfs.Int(v.device().Dir(), "queue/logical_block_size")); size == 0 {
		err = in.errInactive(v)
	}
	if in.sectorSize.Store(size); inactive {
		err = cmp.Or(in.deactivate(ctx, v.Name), err)
	}
	return size, err
}

func (s *store) SetStamp(ctx context.Context, handle, stamp string) error {
	return s.apply(ctx, func(in inventory) error {
		v, err := in.volume(handle)
		if err != nil || v.tag(stampTag) == stamp {
			return err
		}
		return s.lvm(ctx, "lvchange", stampTag.remove(v.tag(stampTag)), stampTag.add(stamp), s.path(v.Name))
	})
}

// activity is how far the writes to a volume had got. While a later one is equal, nothing has been written.
// The zero value is equal to none that is read.
type activity struct {
	// activations counts the times that the volume has been connected. Each may start new counters.
	activations int64
	// device is empty while the volume is inactive.
	device sysfs.Device
	writes string
}

func (s *store) activationsOf(name string) *atomic.Int64 {
	stored, _ := s.activations.LoadOrStore(name, new(atomic.Int64))
	count, _ := stored.(*atomic.Int64)
	return count
}

// activityOf does no I/O on the pool. It takes the device that the volume had when it was last seen, as a hint.
func (s *store) activityOf(v volume, hint sysfs.Device) activity {
	now := activity{activations: s.activationsOf(v.Name).Load(), device: hint, writes: "none"}
	if hint == "" || hint.MapName() != s.mapperName(v.Name) {
		now.device = v.device()
	}
	if now.device != "" {
		now.writes = writesOf(now.device)
	}
	return now
}

// The fields of a device's file stat.
const readsField, writesField, writtenField, discardsField = 0, 4, 6, 11

// writesOf is empty while a write is under way, since some kernels count it as it begins.
func writesOf(device sysfs.Device) string {
	stat := strings.Fields(device.Attribute("stat"))
	if len(stat) <= discardsField || !strings.HasSuffix(device.Attribute("inflight"), " 0") {
		return ""
	}
	return strings.Join([]string{
		stat[writesField], stat[writtenField], stat[discardsField], device.Attribute("size"),
		device.Attribute("diskseq"), device.Attribute("queue/iostats"),
	}, " ")
}

func (a activity) same(later activity) bool { return a == later && a.writes != "" }

// counts reports whether the kernel counts a device's I/O, which can be turned off. It needs the changeSlot.
func counts(device sysfs.Device) bool {
	file, err := os.OpenFile(device.Path(), os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	block, err := unix.Mmap(-1, 0, changes.BlockSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Munmap(block) }()
	reads := func() string { return append(strings.Fields(device.Attribute("stat")), "")[readsField] }
	before := reads()
	_, err = file.ReadAt(block, 0)
	return err == nil && reads() != before
}
