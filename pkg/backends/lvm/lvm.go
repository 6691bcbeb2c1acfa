// Package lvm keeps local volumes and their snapshots as thin volumes in an LVM pool.
// What it knows of each is in the logical volume's tags, which LVM writes along with the volume itself.
package lvm

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// extentBytes is LVM's default. A volume group with larger extents rounds sizes up further.
const extentBytes = 4 << 20

// Home ties handles to the node that made them.
type Home struct {
	// Suffix ends every handle.
	Suffix string
	// Absent explains why the store has nothing under a handle.
	Absent func(handle string) error
	// BeforeDelete is called before anything is deleted.
	BeforeDelete func(handle string) error
}

type store struct {
	reserve.Temporaries
	env     backends.Env
	home    Home
	group   string
	pool    string
	reserve reserve.Reserve
	// overcommit lets volumes and snapshots add up to more than the pool.
	overcommit bool
	// changeSlot admits one change at a time, as LVM's own lock would. A change goes on if its caller leaves.
	changeSlot flight.Slots
	// metadataSlot is held along with the pool's only metadata snapshot.
	metadataSlot flight.Slots
	// disks holds the group's physical volumes, as --devices takes them, once they are known.
	disks   atomic.Pointer[string]
	monitor monitor

	passes passSnapshots
	// sectorSize is zero until it is known.
	sectorSize atomic.Uint32
	// activeStandbys has the mapping of each standby that has been opened, and activations a count for each volume.
	activeStandbys, activations sync.Map
}

var _ interface {
	backends.Lister
	backends.Expander
	backends.CapacityReporter
	backends.SnapshotLister
	backends.GroupSnapshotter
	backends.ChangeTracker
	backends.Rescanner
	backends.HealthChecker
	backends.Locator
	backends.Exporter
	backends.TemporarySnapshotter
	backends.Importer
	backends.Recoverer
	backends.Follower
	backends.StandbyKeeper
} = (*store)(nil)

// Open reads the keys volumeGroup and thinPool.
func Open(env backends.Env, keys *params.Set, home Home) backends.Store {
	return &store{
		env: env, home: home, changeSlot: flight.NewSlots(1, "LVM"), reserve: reserve.Read(keys),
		group: readName(keys, "volumeGroup", "the LVM volume group that holds the thin pool"),
		pool:  readName(keys, "thinPool", "the thin pool's name within the volume group"),

		metadataSlot: flight.NewSlots(1, "the thin pool's metadata"),
		overcommit:   keys.Bool("overcommit", false),
		passes:       passSnapshots{held: map[string]*passSnapshot{}},
	}
}

var validName = bounded.Pattern(`^[\w+.][\w+.-]*$`, 127)

func readName(keys *params.Set, key, wanted string) string {
	name := keys.Required(key, wanted)
	if name != "" && !validName.MatchString(name) {
		keys.Fail(key, "%q is not an LVM name, which has only letters, digits and + _ . -", name)
	}
	return name
}

func (*store) Traits(*params.Set) backends.Traits {
	return backends.Traits{NodeLocal: true, Device: true, KeepsFormat: true, Suspends: true, SizeStep: extentBytes}
}

func (s *store) Ping(ctx context.Context, _ backends.Secrets) error {
	_, err := s.readInventory(ctx)
	return err
}

func (s *store) CheckHost(ctx context.Context) []backends.Finding {
	findings := append(backends.NeedPrograms("lvm2", "lvm", "dmsetup"),
		backends.NeedPrograms("thin-provisioning-tools", "thin_check")...)
	if err := checkDelta(ctx); err != nil {
		findings = append(findings, backends.Finding{
			Problem: "changed blocks cannot be listed, so each backup reads its whole volume: " + err.Error(),
			Cure:    "apt-get install thin-provisioning-tools",
			Warning: true,
		})
	}
	// Ping reports a pool that cannot be read.
	if in, err := s.readInventory(ctx); err == nil && in.pool.Zeroes != yes {
		findings = append(findings, backends.Finding{
			Problem: "the thin pool does not zero new blocks, so a volume can read what deleted ones held",
			Cure:    "lvchange --zero y " + s.path(s.pool),
			Warning: true,
		})
	}
	return findings
}

func (s *store) path(volume string) string { return s.group + "/" + volume }
