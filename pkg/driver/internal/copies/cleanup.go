package copies

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/jobs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/volumes"
)

// cleanUpOrLog is cleanUp for a caller that has failed or been cancelled already.
func (m *Manager) cleanUpOrLog(ctx context.Context, id string, secrets backends.Secrets) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), operation.LongLimit)
	defer cancel()
	if err := m.cleanUp(ctx, id, secrets); err != nil {
		klog.FromContext(ctx).Error(err, "Could not remove what a copy left", "id", id)
	}
}

// cleanUp removes a partial volume or a temporary snapshot. The journal keeps its entry until that has worked.
func (m *Manager) cleanUp(ctx context.Context, id string, secrets backends.Secrets) error {
	if err := m.removeFromStore(ctx, id, secrets); err != nil {
		return err
	}
	return m.temporaries.forget(id)
}

func (m *Manager) removeFromStore(ctx context.Context, id string, secrets backends.Secrets) error {
	kind := kindOf(id)
	s, ref, err := volumes.ResolveAndLock(ctx, m.Catalog, kind, id, secrets)
	if err != nil {
		return err
	}
	if s.Relay != nil { // a scratch volume goes before the snapshot that it was made from
		_ = s.Relay.Abandon(ctx, ref)
	}
	if importer, ok := s.Adapter.(backends.Importer); ok && kind == csiid.Volume {
		err = importer.Abandon(ctx, ref)
	} else if snapshotter, ok := s.Adapter.(backends.Snapshotter); ok && kind == csiid.Snapshot {
		err = snapshotter.DeleteSnapshot(ctx, ref)
	}
	if errors.Is(err, fault.NotFound) {
		return nil
	}
	return err
}

// removePartialVolumes removes the volumes that the last server was filling, and retries while a store is down.
// The provisioner's next try starts each import anew.
func (m *Manager) removePartialVolumes(ctx context.Context, pending []jobs.Cleanup) {
	removed := func(cleanup jobs.Cleanup) bool {
		spec := operation.Spec{Name: "CleanUp", Subject: cleanup.ID, Limit: operation.LongLimit, Background: true}
		err := m.Runner.Run(ctx, spec, func(ctx context.Context) error { return m.cleanUp(ctx, cleanup.ID, nil) })
		if fault.Busy.Ignore(err) != nil {
			klog.ErrorS(err, "Could not remove what a copy left")
		}
		return err == nil
	}
	for pause := time.Second; ; pause = min(2*pause, time.Hour) {
		if pending = slices.DeleteFunc(pending, removed); len(pending) == 0 || !poll.Sleep(ctx, pause) {
			return
		}
	}
}
