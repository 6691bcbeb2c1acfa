// Package admin reports on a server: its status, inventory, metrics, the health of its volumes and what its host lacks.
// It changes no volume.
package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/copies"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// Admin reports on one server.
type Admin struct {
	Catalog *catalog.Catalog
	Node    *node.Node
	Runner  *operation.Runner
	Copies  *copies.Manager
	// Peers is nil unless peers are configured, and Nodes unless this is also a controller.
	Peers *peers.Peers
	Nodes *peers.Nodes
	// Placer is set along with Nodes.
	Placer *placement.Placer

	Mode                               config.Mode
	DriverName, NodeName, Installation string
	// ClassesFile, if set, lists the StorageClasses that the metrics and the HTTP status check.
	ClassesFile string

	targets targetChecks
}

// lengthy is the age from which a call is worth an operator's notice.
const lengthy = 3 * time.Second

// Status checks the stores, these classes and the staged volumes, and lists the work in progress.
func (a *Admin) Status(ctx context.Context, classes []adminapi.Class) (adminapi.Status, error) {
	status := a.overview(ctx, classes)
	if a.Mode != config.ModeController {
		for _, report := range a.checkVolumes(ctx) {
			if fs, measured := filesystemOf(report); measured {
				status.Filesystems = append(status.Filesystems, fs)
			}
			for _, p := range report.Problems {
				status.Problems = append(status.Problems, adminapi.Problem{
					ID: report.ID, Reason: p.Reason, Message: operation.Redact(ctx, p.Message),
				})
			}
		}
	}
	status.Work = a.work()
	return status, nil
}

func filesystemOf(report node.Report) (_ adminapi.Filesystem, measured bool) {
	bytes, inodes := report.Usage.Bytes, report.Usage.Inodes
	return adminapi.Filesystem{
		ID: report.ID, Used: bytes.Used, Available: bytes.Available,
		Inodes: float64(inodes.Used) / float64(max(1, inodes.Total)), // btrfs counts none
	}, bytes.Total > 0
}

// overview is the part of a status that names no volume.
func (a *Admin) overview(ctx context.Context, classes []adminapi.Class) adminapi.Status {
	status := adminapi.Status{Stores: a.checkStores(ctx), Classes: a.checkClasses(ctx, classes)}
	if a.Peers != nil {
		if err := a.Peers.Check(); err != nil {
			status.Certificate = err.Error()
		}
	}
	if a.Nodes != nil {
		status.Channel = a.Nodes.Report()
	}
	return status
}

// work returns the copies, and the other calls that are taking long.
func (a *Admin) work() (work []adminapi.Work) {
	add := func(name string, running map[string]*jobs.Progress) {
		for _, p := range running {
			subject := fmt.Sprintf("volume %.200q", p.For)
			work = append(work, adminapi.Work{Name: name, Subject: subject, Began: p.Began, Progress: p.String()})
		}
	}
	imports, uploads := a.Copies.Running()
	add("Copy", imports)
	add("Backup", uploads)
	for _, op := range a.Runner.Running() {
		_, subject := op.About()
		shown := slices.ContainsFunc(work, func(w adminapi.Work) bool { return w.Subject == subject })
		if subject != "" && !shown && !op.Background && time.Since(op.Began) > lengthy {
			work = append(work, adminapi.Work{Name: op.Name, Subject: subject, Began: op.Began})
		}
	}
	return work
}

// answersFor leaves network stores to the controller, so that a scrape of every node does not log in to each.
func (a *Admin) answersFor(s *catalog.Store) bool {
	return s.ReachableIn(a.Mode) && !s.Excluded && (a.Mode != config.ModeNode || s.NodeLocal())
}

func (a *Admin) checkStores(ctx context.Context) []adminapi.Store {
	ctx, cancel := WithHealthTimeout(ctx)
	defer cancel()
	stores := make([]adminapi.Store, len(a.Catalog.Stores))
	_ = flight.Each(a.Catalog.Stores, func(i int, s *catalog.Store) error { // which logs a panic
		seen := &stores[i]
		*seen = adminapi.Store{Name: s.Name, Backend: s.Backend, Excluded: s.Excluded && s.ReachableIn(a.Mode)}
		seen.Asked = s.SelfSufficient() && a.answersFor(s)
		if !seen.Asked {
			return nil
		}
		if err := s.Ping(ctx, nil); err != nil {
			seen.Problem = operation.Redact(ctx, err.Error())
		} else if room, err := s.Available(ctx, params.New(nil)); err == nil {
			seen.Room = &room
		}
		return nil
	})
	return stores
}

func (a *Admin) checkClasses(ctx context.Context, classes []adminapi.Class) map[string]string {
	mistakes := map[string]string{}
	for _, class := range classes {
		mistakes[class.Name] = ""
		if err := a.checkClass(class); err != nil {
			mistakes[class.Name] = operation.Redact(ctx, err.Error())
		}
	}
	return mistakes
}

// checkClass checks the parameters, and has this node's kernel check the mount options.
func (a *Admin) checkClass(class adminapi.Class) error {
	c, fs, err := a.Catalog.CheckClass(class.Parameters)
	if err != nil {
		return err
	}
	flags, err := mounter.ParseFlags(class.MountOptions)
	if err != nil || c.Store.Excluded {
		return err
	}
	return flags.Try(cmp.Or(c.Traits.ShareType, fs.Default))
}

// installedClasses reads the file anew, since kubelet replaces it when the chart changes.
func (a *Admin) installedClasses() (classes []adminapi.Class, err error) {
	if a.ClassesFile == "" {
		return nil, nil
	}
	text, err := bounded.ReadFile(a.ClassesFile, 1)
	if err == nil {
		err = json.Unmarshal(text, &classes)
	}
	if err != nil {
		return nil, fmt.Errorf("--classes: %w", err)
	}
	return classes, nil
}
