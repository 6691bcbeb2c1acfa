// Package copies moves the contents of volumes between stores, nodes and backup targets.
//
// A copy or a backup reads a temporary snapshot, so that the volume's pods keep running. The journal lists each
// temporary snapshot and each half-filled volume, so that a restart leaks neither. Temporary snapshots are deleted
// when their store runs short of room.
package copies

import (
	"context"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/backups"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

// Options are what a Manager works with.
type Options struct {
	Catalog *catalog.Catalog
	Writers *volumes.Writers
	Runner  *operation.Runner
	Targets *backups.Targets
	// Peers is nil unless peers are configured.
	Peers    *peers.Peers
	Meetings Meetings
	// Standbys finds and reads the standbys that this node keeps.
	Standbys peers.Source
	// Copied counts bytes by store.
	Copied *prometheus.CounterVec

	Mode               config.Mode
	NodeName, StateDir string
}

// Manager runs one server's imports, exports and backups.
type Manager struct {
	Options
	Journal jobs.Journal

	temporaries *temporaries
	imports     *jobs.Board[backends.Volume]
	uploads     *jobs.Board[backup.Backup]
	groups      *jobs.Board[[]backup.Backup]
	groupTries  groupTries
	tenants     tenants
}

// New touches neither the host nor the network.
func New(o Options) *Manager {
	journal := jobs.Journal(filepath.Join(o.StateDir, "jobs"))
	return &Manager{
		Options: o, Journal: journal, temporaries: newTemporaries(journal, o.Catalog.Stores),
		imports: jobs.NewBoard[backends.Volume](o.Runner, importsAtOnce),
		uploads: jobs.NewBoard[backup.Backup](o.Runner, backupsAtOnce),
		groups:  jobs.NewBoard[[]backup.Backup](o.Runner, 0), // only their members take turns

		groupTries: groupTries{byEntry: map[string]groupTry{}},
	}
}

// Start takes over the last server's pending cleanups, so it must come before any import or backup.
// The background work runs in the group until ctx ends.
func (m *Manager) Start(ctx context.Context, group *errgroup.Group) {
	pending, err := m.Journal.All()
	if err != nil {
		klog.ErrorS(err, "A record of an unfinished copy cannot be read")
	}
	var partial []jobs.Cleanup
	for _, cleanup := range pending {
		if cleanup.Kind == jobs.PartialVolume {
			partial = append(partial, cleanup)
		} else {
			m.adoptTemporary(cleanup)
		}
	}
	group.Go(func() error { m.removePartialVolumes(ctx, partial); return nil })
	group.Go(func() error { m.discardAbandonedGroups(ctx); return nil })
	for _, s := range m.Catalog.Stores {
		group.Go(func() error { m.watchTemporaries(ctx, s); return nil })
	}
	if m.Mode != config.ModeNode || m.Peers != nil && len(m.Catalog.Local().Stores) > 0 { // it makes backups
		for _, target := range m.Targets.Names() {
			group.Go(func() error { m.maintainBackups(ctx, target); return nil })
		}
	}
}

// Stop cancels every import and backup, and does not wait.
func (m *Manager) Stop() {
	m.imports.Stop()
	m.groups.Stop()
	m.uploads.Stop()
}

// Running returns the progress of the imports and of the backups that have not ended.
func (m *Manager) Running() (imports, uploads map[string]*jobs.Progress) {
	return m.imports.Running(), m.uploads.Running()
}

// counting returns a function that adds bytes to a job's progress and to the metric.
func (m *Manager) counting(progress *jobs.Progress) func(bytes int64) {
	total := m.Copied.WithLabelValues(progress.Store)
	return func(bytes int64) {
		progress.Done.Add(bytes)
		total.Add(float64(bytes))
	}
}
