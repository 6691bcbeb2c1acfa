package scaleio

import (
	"context"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
)

var _ backends.ScratchKeeper = (*store)(nil)

func (s *store) ScratchPrefix() string { return "ht" + s.env.ScratchOwner() + "-" }

func (s *store) Scratches(ctx context.Context, secrets backends.Secrets) (handles []string, _ error) {
	all, err := s.gateway.as(secrets).volumes(ctx)
	for _, v := range all {
		if strings.HasPrefix(v.Name, s.ScratchPrefix()) {
			handles = append(handles, v.Name)
		}
	}
	return handles, err
}

// Promote makes a writable snapshot. The array deletes by id, which a rename keeps, so a request to delete
// the scratch volume would take the new volume if it arrived after the rename.
func (s *store) Promote(ctx context.Context, scratch string, req backends.CreateRequest) error {
	a := s.gateway.as(req.Secrets)
	v, err := a.findVolume(ctx, scratch)
	if err != nil {
		return err
	}
	return a.snapshotVolumes(ctx, true, snapshotDef{v.ID, req.Handle})
}

// CheckRoom goes by the room for thick volumes, which is real.
func (s *store) CheckRoom(ctx context.Context, secrets backends.Secrets) (time.Duration, error) {
	room, err := s.room(ctx, secrets)
	if err != nil {
		return 0, err
	}
	return reserve.CheckPool(s.pool, room.Thick*kib, room.Size*kib)
}
