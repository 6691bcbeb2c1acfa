package relay

import (
	"context"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// ExportsChanges implements backends.Exporter.
func (*Store) ExportsChanges(context.Context, string) bool { return false }

// Export implements backends.Exporter. A snapshot itself cannot be attached in every store, nor to several nodes.
func (s *Store) Export(ctx context.Context, req backends.ExportRequest) error {
	snapshot, err := s.Snapshot(ctx, req.Ref)
	if err != nil {
		return err
	}
	return s.onSomeNode(ctx, req.Secrets, func(a *attempt) error {
		_, err := a.open(backends.CreateRequest{
			Size: snapshot.Size, Access: backends.Access{Block: true}, Params: params.New(nil),
			Origin: backends.Origin{Snapshot: req.Handle},
		}, false)
		if err != nil {
			return err
		}
		return a.read(req)
	})
}

// Create implements backends.Importer, for a request with Contents.
func (s *Store) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	blank, err := s.scratchFor(req)
	if err != nil {
		return backends.Volume{}, err
	}
	s.sweepOrLog(ctx, req.Secrets) // what a killed attempt left may hold the room that this one needs
	err = s.onSomeNode(ctx, req.Secrets, func(a *attempt) error {
		sectorSize, err := a.open(blank, true)
		if err == nil {
			err = a.write(req.Contents, sectorSize)
		}
		if err != nil {
			return err
		}
		return a.promote(req)
	})
	if err != nil {
		return backends.Volume{}, err
	}
	volume, err := s.Volume(ctx, req.Ref)
	if err != nil {
		return volume, fault.Unavailable.Errorf("it was made, and cannot be looked up: %w", err)
	}
	return volume, nil
}

// scratchFor describes the empty volume that is to take a request's contents.
func (s *Store) scratchFor(req backends.CreateRequest) (backends.CreateRequest, error) {
	blank := backends.CreateRequest{Size: req.Size, Access: backends.Access{Block: true}, Params: req.Params}
	if s.store.Traits.Device || req.Access.Block {
		return blank, nil
	}
	// The store mounts the filesystem itself. It must know its type, and grows it only when it grows the volume.
	format, _ := catalog.ParseFormat(req.Format)
	step := max(1, s.store.Traits.SizeStep)
	blank.Access = backends.Access{Filesystem: format.Filesystem}
	blank.Size = (req.Contents.Size + step - 1) / step * step
	switch {
	case format.Filesystem == "":
		return blank, fault.Invalid.Errorf("its source holds neither ext4 nor xfs; ask for a raw block volume")
	case req.Size == blank.Size && req.Size > req.Contents.Size:
		return blank, fault.OutOfRange.Errorf("%s would not grow its source's filesystem of %d bytes to fill it; "+
			"ask for at least %d bytes", s.store.Backend, req.Contents.Size, blank.Size+step)
	}
	return blank, nil
}

// Abandon implements backends.Importer. Only scratch volumes are ever unfinished, so it removes the unused ones.
// It does not fail, since KeepClean tries again.
func (s *Store) Abandon(ctx context.Context, ref backends.Ref) error {
	s.sweepOrLog(ctx, ref.Secrets)
	return nil
}

func (s *Store) sweepOrLog(ctx context.Context, secrets backends.Secrets) {
	if err := s.sweep(ctx, secrets); err != nil {
		klog.FromContext(ctx).V(2).Info("A scratch volume may remain", "err", err)
		s.sweepLater()
	}
}
