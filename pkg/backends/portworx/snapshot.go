package portworx

import (
	"context"
	"net/http"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/labels"
)

func (v volume) asSnapshot() backends.Snapshot {
	return backends.Snapshot{
		Handle: v.Locator.Name, Volume: v.Locator.Labels[sourceLabel], Size: v.Spec.Size, Created: v.Ctime,
	}
}

func (s *store) Snapshot(ctx context.Context, ref backends.Ref) (backends.Snapshot, error) {
	v, err := api{s.cluster, ref.Secrets}.findSnapshot(ctx, ref.Handle)
	return v.asSnapshot(), err
}

func (s *store) Snapshots(ctx context.Context, secrets backends.Secrets) ([]backends.Snapshot, error) {
	owned, err := s.owned(ctx, secrets, snapshotName)
	var snapshots []backends.Snapshot
	for _, v := range owned {
		snapshots = append(snapshots, v.asSnapshot())
	}
	return snapshots, err
}

func (s *store) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (backends.Snapshot, error) {
	a := api{s.cluster, req.Secrets}
	var made struct {
		ID string `json:"snapshot_id"`
	}
	v, err := a.ensure(ctx, req.Handle, func() error {
		source, err := a.findVolume(ctx, req.Volume)
		if err != nil {
			return err
		}
		own := map[string]string{sourceLabel: req.Volume}
		return req.Writers.Pause(func() error {
			return a.call(ctx, http.MethodPost, "/v1/volumes/snapshots", struct {
				Source string            `json:"volume_id"`
				Name   string            `json:"name"`
				Labels map[string]string `json:"labels"`
			}{source.ID, req.Handle, labels.New(s.env, backends.Claim{}, own)}, &made)
		})
	})
	if _, inSet := req.Writers.(backends.SetWriters); inSet && err == nil && made.ID != "" && made.ID != v.ID {
		return backends.Snapshot{}, backends.ErrLateSnapshot
	}
	return v.asSnapshot(), err
}

// DeleteSnapshot removes every snapshot of the name: a call that timed out may have taken one after its retry did.
func (s *store) DeleteSnapshot(ctx context.Context, ref backends.Ref) error {
	a := api{s.cluster, ref.Secrets}
	for removed := ""; ; {
		v, err := a.findSnapshot(ctx, ref.Handle)
		if err != nil || v.ID == removed {
			return err
		}
		if err := a.discard(ctx, v); err != nil {
			return err
		}
		removed = v.ID
	}
}
