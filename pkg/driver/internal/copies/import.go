package copies

import (
	"context"
	"io"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

const (
	importsAtOnce = 4
	// progressEvery is how long a call waits for its import before it answers with the progress.
	progressEvery = 10 * time.Second
)

// ImportRequest asks for a volume whose source is in another store, on another node or in a backup.
type ImportRequest struct {
	Class catalog.Class
	// Ref and Name are the new volume's.
	Ref      backends.Ref
	Name     string
	SourceID string
	// Ticket is the controller's, if the source is on another node.
	Ticket *peers.Ticket
	// Create checks that the class can use the source, and has the store create the volume with these contents.
	Create func(context.Context, transfer.Header, *backends.Contents) (backends.Volume, error)
}

// Import starts the import, or asks after the one that is running. Until that ends, the error is a jobs.ErrPending.
func (m *Manager) Import(ctx context.Context, req ImportRequest) (backends.Volume, error) {
	s := req.Class.Store
	importer, err := catalog.Ability[backends.Importer](s,
		"take data from another store or from a backup; use `kubectl hawser move`")
	if err != nil {
		return backends.Volume{}, err
	}
	id := s.VolumeID(req.Ref.Handle)
	spec := operation.Spec{
		Name: "Import", Subject: "source " + req.SourceID, Limit: operation.LongLimit, Secrets: req.Ref.Secrets,
	}
	// Each target has a queue. Any other source parses as no target, and all of those share the unnamed queue.
	restored, _ := backup.ParseID(req.SourceID)
	return m.imports.Ask(ctx, progressEvery, jobs.Job[backends.Volume]{
		Key: id, Store: s.Name, For: req.Name, Queue: restored.Target, Spec: spec,
		Work: func(ctx context.Context, progress *jobs.Progress) (volume backends.Volume, err error) {
			if err := operation.Lock(ctx, id); err != nil {
				return volume, err
			}
			volume, err = importer.Volume(ctx, req.Ref)
			// An Importer reports the origin only once the contents are durable.
			filled := err == nil && (volume.Origin != nil || s.Relay != nil)
			if fault.NotFound.Ignore(err) != nil || filled {
				return volume, err
			}
			if err := m.Journal.Add(jobs.Cleanup{Kind: jobs.PartialVolume, ID: id}); err != nil {
				return volume, err
			}
			volume, err = jobs.InTurn(ctx, progress, func() (backends.Volume, error) {
				return m.fill(ctx, req, progress)
			})
			if err != nil {
				m.cleanUpOrLog(ctx, id, req.Ref.Secrets)
				return volume, err
			}
			return volume, m.Journal.Remove(id)
		},
	})
}

func (m *Manager) fill(ctx context.Context, req ImportRequest, progress *jobs.Progress) (backends.Volume, error) {
	contents, err := m.openSource(ctx, req)
	if err != nil {
		return backends.Volume{}, err
	}
	defer contents.Close()
	from, err := transfer.NewReader(contents)
	devices := req.Class.Traits.Device || req.Class.Traits.RawBlock
	switch {
	case err != nil:
		return backends.Volume{}, err
	case from.Files && devices:
		return backends.Volume{}, fault.Invalid.Errorf("the source holds files, and this class makes devices; " +
			"use a class of directories, or `kubectl hawser move`")
	case !from.Files && !devices:
		return backends.Volume{}, fault.Invalid.Errorf("the source is a device, and this class makes directories; " +
			"use a class of devices, or `kubectl hawser move`")
	}
	progress.Total.Store(from.Bytes)
	from.OnData = m.counting(progress)
	return req.Create(ctx, from.Header, &backends.Contents{
		Shape: backends.Shape{Files: from.Files, SectorSize: from.SectorSize, Bytes: from.Bytes},
		Size:  from.Size, CopyBlocks: from.Blocks, CopyFiles: from.Tree,
	})
}

func (m *Manager) openSource(ctx context.Context, req ImportRequest) (io.ReadCloser, error) {
	id, copyName := req.SourceID, req.Class.Store.VolumeID(req.Ref.Handle)
	if backupID, ok := backup.ParseID(id); ok {
		return m.Targets.Restore(ctx, backupID), nil
	} else if csiid.KindOf(id) == csiid.Standby && req.Ticket == nil {
		return m.Standbys.Read(ctx, id), nil
	} else if m.Peers != nil && req.Ticket != nil {
		return m.Peers.Pull(ctx, id, req.Ticket)
	}
	from, err := m.findSource(ctx, id)
	// Without a controller, a store that this server does not have may be configured on a peer.
	notConfigured := from.store.Store == nil && fault.Of(err) == fault.Precondition && m.Mode == config.ModeAll
	if m.Peers != nil && (fault.Of(err) == fault.Elsewhere || notConfigured) {
		return m.Peers.Pull(ctx, id, nil)
	} else if err != nil {
		return nil, err
	}
	return stream(ctx, func(ctx context.Context, to outlet) error { return m.send(ctx, from, copyName, to) }), nil
}
