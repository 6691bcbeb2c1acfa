// Package local serves volumes from the node's own disks: image files, directories and existing block devices.
package local

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/internal/linux/quota"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/pathstore"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
	"github.com/hawser-csi/hawser/pkg/backends/lvm"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const imageStep = 1 << 20

// Backend returns the adapter for local disk.
func Backend() backends.Backend {
	var ledger pathstore.Ledger
	open := func(env backends.Env, keys *params.Set) backends.Store {
		if keys.Has("volumeGroup") || keys.Has("thinPool") {
			d := disk{env: env, path: "the thin pool"}
			home := lvm.Home{Suffix: backends.NodeSuffix(env.Node), Absent: d.Absent, BeforeDelete: d.recordDeletion}
			return lvm.Open(env, keys, home)
		}
		return openPath(env, keys, &ledger)
	}
	return backends.Backend{Name: "local", Open: open, Static: func(backends.Env) backends.Store { return static{} }}
}

// store keeps volumes under a directory of this node.
type store struct {
	*pathstore.Store
	pathstore.Groups
	pathstore.StandbyImages
	disk disk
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
	backends.Sampler
	backends.Locator
	backends.Recoverer
	backends.Exporter
	backends.LiveExporter
	backends.TemporarySnapshotter
	backends.Importer
	backends.Follower
	backends.StandbyKeeper
} = store{}

func openPath(env backends.Env, keys *params.Set, ledger *pathstore.Ledger) store {
	d := disk{env: env, path: absolutePath(keys, "the directory that holds the volumes")}
	d.mount = readMount(keys, d.path)
	shared := &pathstore.Store{
		Env: env, Host: d, Where: d.path, Suffix: backends.NodeSuffix(env.Node),
		Sizing: pathstore.FitsUnpromised, Reserve: reserve.Read(keys), FollowImage: d.followImage,
	}
	ledger.Add(shared)
	if keys.Bool("overcommit", false) {
		shared.Sizing = pathstore.FitsFree
	}
	return store{shared, pathstore.Groups{Of: shared}, pathstore.StandbyImages{In: shared}, d}
}

func absolutePath(p *params.Set, wanted string) string {
	path := p.Required("path", wanted)
	if path != "" && !filepath.IsAbs(path) {
		p.Fail("path", "%q is not an absolute path", path)
	}
	return filepath.Clean(path)
}

func readClass(p *params.Set) pathstore.Class {
	return pathstore.Class{
		Layout: pathstore.Layout(p.Enum("layout", string(pathstore.Image), string(pathstore.Image),
			string(pathstore.Directory))),
		Fuzzy: p.Bool("allowFuzzyCopy", false), RawSectorSize: readSectorSize(p),
	}
}

func (store) Traits(p *params.Set) backends.Traits {
	if readClass(p).Layout == pathstore.Directory {
		return backends.Traits{NodeLocal: true}
	}
	return backends.Traits{NodeLocal: true, Device: true, RawBlock: true, KeepsFormat: true, SizeStep: imageStep}
}

func (s store) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	volume, _, err := s.Make(ctx, req, readClass(req.Params))
	return volume, err
}

func (s store) Promote(
	ctx context.Context, name string, sectorSize uint32, req backends.CreateRequest,
) (backends.Volume, error) {
	return s.PromoteTo(ctx, readClass(req.Params), name, sectorSize, req)
}

func (s store) CheckHost(ctx context.Context) []backends.Finding {
	var findings []backends.Finding
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		findings = append(findings, backends.Finding{
			Problem: "there are no loop devices, which image volumes need",
			Cure:    "modprobe loop; in a container, mount the host's /dev",
		})
	}
	// Ping reports a directory that cannot be entered.
	_ = s.disk.Enter(ctx, "", func(top tree.Dir) error {
		findings = append(findings, s.checkFilesystem(top)...)
		if !quota.Enforced(top.Fd()) {
			findings = append(findings, backends.Finding{
				Problem: s.disk.path + " has no project quotas, so the size of directory volumes is not enforced",
				Cure:    "use image volumes, or keep the store on xfs or ext4 mounted with prjquota",
				Warning: true,
			})
		}
		return nil
	})
	return findings
}

func (s store) checkFilesystem(top tree.Dir) []backends.Finding {
	var fs unix.Statfs_t
	switch err := unix.Fstatfs(top.Fd(), &fs); {
	case err == nil && fs.Type == unix.BTRFS_SUPER_MAGIC && s.Sizing == pathstore.FitsUnpromised:
		return []backends.Finding{{
			Problem: "btrfs needs new space for every overwrite, so a volume cannot be promised its size",
			Cure:    "keep the store on xfs or ext4", Warning: true,
		}}
	case !top.CanReflink("."):
		cost := "so a snapshot copies all of a volume's data, and takes as much space"
		if err := writelog.Available(); err != nil {
			cost += fmt.Sprintf("; so does each backup, and the volume takes no writes meanwhile, "+
				"as the kernel cannot track them (%v)", err)
		}
		return []backends.Finding{{
			Problem: s.disk.path + " has no reflinks, " + cost,
			Cure:    "keep the store on xfs, or use an LVM thin pool", Warning: true,
		}}
	}
	return nil
}
