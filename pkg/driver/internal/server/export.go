package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const giveContents = "give its data to another store or to a backup; use `kubectl hawser move`"

// exportable is a volume or snapshot that this server can read.
type exportable struct {
	store *catalog.Store
	kind  catalog.IDKind
	ref   backends.Ref
}

// findExportable uses the store's own secrets, since a request's are for the store that it names.
func (d *Driver) findExportable(ctx context.Context, id string) (e exportable, err error) {
	e.kind = catalog.KindOf(id)
	if e.store, e.ref, err = d.catalog.ResolveRef(ctx, e.kind, id, nil); err != nil {
		return e, err
	}
	if _, err := catalog.Ability[backends.Exporter](e.store, giveContents); err != nil {
		return e, err
	}
	if e.kind == catalog.SnapshotID {
		_, err = e.store.Adapter.(backends.Snapshotter).Snapshot(ctx, e.ref)
	} else {
		_, err = e.store.Adapter.(backends.Provisioner).Volume(ctx, e.ref)
	}
	return e, err
}

// send reads a volume through a snapshot of its own, so that its pods are held up no longer than by any other.
func (d *Driver) send(ctx context.Context, e exportable, to *transfer.Writer) (err error) {
	if e.kind == catalog.SnapshotID {
		return export(ctx, e.store, backends.ExportRequest{Ref: e.ref}, to)
	}
	request := backends.SnapshotRequest{Ref: e.ref, Volume: e.ref.Handle}
	request.Handle = e.store.Adapter.(backends.Snapshotter).SnapshotHandle("copy " + rand.Text())
	remains := jobs.Remains{ID: catalog.SnapshotID.Encode(e.store.Name, request.Handle)}
	if err := d.journal.Add(remains); err != nil {
		return err
	}
	defer func() { d.undo(ctx, remains, e.ref.Secrets) }()
	if _, err := d.cut(ctx, e.store, request); err != nil {
		return err
	}
	return export(ctx, e.store, backends.ExportRequest{Ref: request.Ref}, to)
}

// cut takes a snapshot in an operation of its own, whose locks on the volume end with it.
func (d *Driver) cut(
	ctx context.Context, s *catalog.Store, request backends.SnapshotRequest,
) (taken backends.Snapshot, err error) {
	spec := operation.Spec{Name: "Cut", Limit: longLimit, Background: true, Secrets: valuesOf(request.Secrets)}
	err = d.runner.Run(ctx, spec, func(ctx context.Context) (err error) {
		taken, err = d.takeSnapshot(ctx, s, request)
		return err
	})
	return taken, err
}

func export(ctx context.Context, s *catalog.Store, request backends.ExportRequest, to *transfer.Writer) error {
	id := func(handle string) string { return catalog.SnapshotID.Encode(s.Name, handle) }
	if err := operation.Share(ctx, id(request.Handle), id(cmp.Or(request.Base, request.Handle))); err != nil {
		return err
	}
	snapshot, err := s.Adapter.(backends.Snapshotter).Snapshot(ctx, request.Ref)
	if err != nil {
		return err
	}
	head, err := sample(ctx, s, backends.Origin{Snapshot: request.Handle})
	if err != nil {
		return err
	}
	request.Begin = func(shape backends.Shape) (backends.Receiver, error) {
		return to, to.Begin(transfer.Header{
			Files: shape.Files, SectorSize: shape.SectorSize, Bytes: shape.Bytes,
			Size: snapshot.Size, Format: string(snapshot.Format), Head: head, Changes: request.Base != "",
		})
	}
	return s.Adapter.(backends.Exporter).Export(ctx, request)
}

// forPeers is what other nodes may read: local stores alone.
type forPeers struct{ *Driver }

func (d forPeers) find(ctx context.Context, id string) (exportable, error) {
	name, _, _ := catalog.KindOf(id).Parse(id)
	if s := d.catalog.Named(name); s == nil || !s.NodeLocal() {
		return exportable{}, fault.Elsewhere.Errorf("the node %s has no such local store", d.options.NodeName)
	}
	return d.findExportable(ctx, id)
}

func (d forPeers) Find(ctx context.Context, id string) error {
	spec := operation.Spec{Name: "FindForPeer", Limit: shortLimit, Background: true}
	return d.runner.Await(ctx, spec, func(ctx context.Context) error {
		_, err := d.find(ctx, id)
		return err
	})
}

func (d forPeers) Send(ctx context.Context, id string, out io.Writer) {
	spec := d.observed(operation.Spec{Name: "SendToPeer", Limit: longLimit, Background: true})
	_ = transfer.Write(out, func(to *transfer.Writer) error { // which the spec logs
		return d.runner.Run(ctx, spec, func(ctx context.Context) error {
			e, err := d.find(ctx, id)
			if err != nil {
				return err
			}
			return d.send(ctx, e, to)
		})
	})
}
