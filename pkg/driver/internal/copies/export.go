package copies

import (
	"cmp"
	"context"
	"io"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Exportable is a store whose snapshots can be read.
type Exportable struct {
	*catalog.Store
	backends.Exporter
}

// AsExportable fails for a store whose snapshots cannot be read.
func AsExportable(s *catalog.Store) (Exportable, error) {
	exporter, err := catalog.Ability[backends.Exporter](s,
		"give its data to another store or to a backup, since it takes no snapshots; use `kubectl hawser move`")
	return Exportable{s, exporter}, err
}

// kindOf returns Snapshot or Volume. An id of any other kind counts as a Volume, and then fails to parse as one.
func kindOf(id string) csiid.Kind {
	if csiid.KindOf(id) == csiid.Snapshot {
		return csiid.Snapshot
	}
	return csiid.Volume
}

// source is a volume or snapshot that this server can read.
type source struct {
	store Exportable
	kind  csiid.Kind
	ref   backends.Ref
}

// findSource uses the source store's own secrets, since a request's secrets are for the store of the new volume.
func (m *Manager) findSource(ctx context.Context, id string) (from source, err error) {
	from.kind = kindOf(id)
	if from.store.Store, from.ref, err = m.Catalog.ResolveRef(ctx, from.kind, id, nil); err != nil {
		return from, err
	}
	if from.store, err = AsExportable(from.store.Store); err != nil {
		return from, err
	}
	if from.kind == csiid.Snapshot {
		_, err = from.store.Snapshot(ctx, from.ref)
	} else {
		_, err = from.store.Volume(ctx, from.ref)
	}
	return from, err
}

// outlet is the writing end of a stream. hangUp breaks the stream, and ends a write that waits for a slow reader.
type outlet struct {
	*transfer.Writer
	hangUp context.CancelCauseFunc
}

func stream(ctx context.Context, write func(context.Context, outlet) error) io.ReadCloser {
	ctx, hangUp := context.WithCancelCause(ctx)
	return transfer.Pipe(ctx, func(ctx context.Context, out io.Writer) error {
		return transfer.Write(out, func(to *transfer.Writer) error { return write(ctx, outlet{to, hangUp}) })
	})
}

// send reads a volume through a temporary snapshot, so that its pods pause only as they do for any snapshot.
// The snapshot is named after the copy, so that a retry finds and removes it even if the journal has been lost.
// A copy for a peer has a random name, and relies on the journal alone.
func (m *Manager) send(ctx context.Context, from source, copyName string, to outlet) error {
	if from.kind == csiid.Snapshot {
		return export(ctx, from.store, backends.ExportRequest{Ref: from.ref}, to.Writer)
	}
	request := backends.SnapshotRequest{Ref: from.ref, Volume: from.ref.Handle}
	request.Handle = from.store.SnapshotHandle("copy " + copyName)
	t, _, err := m.takeTemporary(ctx, from.store, request, jobs.Cleanup{Kind: jobs.TemporarySnapshot})
	if err != nil {
		return err
	}
	defer func() { _ = m.giveUp(ctx, t) }()
	defer context.AfterFunc(t.life, func() { to.hangUp(errReclaimed) })()
	return m.exportApart(ctx, from.store, backends.ExportRequest{Ref: request.Ref}, to.Writer)
}

// exportApart is export in an operation of its own, whose locks on the snapshots end with it.
func (m *Manager) exportApart(
	ctx context.Context, s Exportable, request backends.ExportRequest, to *transfer.Writer,
) error {
	spec := operation.Spec{Name: "Export", Limit: operation.LongLimit, Background: true, Secrets: request.Secrets}
	return m.Runner.Run(ctx, spec, func(ctx context.Context) error { return export(ctx, s, request, to) })
}

func export(ctx context.Context, s Exportable, request backends.ExportRequest, to *transfer.Writer) error {
	err := operation.Share(ctx, s.SnapshotID(request.Handle), s.SnapshotID(cmp.Or(request.Base, request.Handle)))
	if err != nil {
		return err
	}
	snapshot, err := s.Snapshot(ctx, request.Ref)
	if err != nil {
		return err
	}
	head, err := s.Sample(ctx, backends.Origin{Snapshot: request.Handle})
	if err != nil {
		return err
	}
	request.Begin = func(shape backends.Shape) (backends.Receiver, error) {
		if head == nil {
			head = shape.Head
		}
		return to, to.Begin(transfer.Header{
			Files: shape.Files, SectorSize: shape.SectorSize, Bytes: shape.Bytes,
			Size: snapshot.Size, Format: string(snapshot.Format), Head: head, Changes: request.Base != "",
		})
	}
	if err := s.Export(ctx, request); err != nil {
		return err
	}
	return checkStillThere(ctx, s, request, snapshot)
}

// checkStillThere follows an export. Another controller does not share this one's locks,
// and may have deleted a snapshot while it was being read.
func checkStillThere(ctx context.Context, s Exportable, request backends.ExportRequest, read backends.Snapshot) error {
	now, err := s.Snapshot(ctx, request.Ref)
	if err == nil && request.Base != "" {
		_, err = s.Snapshot(ctx, backends.Ref{Handle: request.Base, Secrets: request.Secrets})
	}
	if fault.Of(err) == fault.NotFound || err == nil && !now.Created.Equal(read.Created) {
		return fault.Busy.Errorf("a snapshot was deleted while it was being read")
	}
	return err
}
