package rbd

import (
	"cmp"
	"context"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

func (s *store) Available(ctx context.Context, _ *params.Set, secrets backends.Secrets) (int64, error) {
	free, _, err := s.poolSpace(ctx, secrets)
	return free, err
}

// MarkTemporary has nothing to note, since the store refuses no volume for lack of room.
func (*store) MarkTemporary(string) {}

// CheckRoom must not be late, since nothing can be deleted from a full pool. Ceph renews its figures every 5 seconds.
func (s *store) CheckRoom(ctx context.Context, secrets backends.Secrets) (time.Duration, error) {
	free, stored, err := s.poolSpace(ctx, secrets)
	if err != nil {
		return 0, err
	}
	return reserve.CheckPool(cmp.Or(s.dataPool, s.pool), free, free+stored)
}

func (s *store) poolSpace(ctx context.Context, secrets backends.Secrets) (free, stored int64, err error) {
	usage, err := decode[struct {
		Pools []struct {
			Name  string `json:"name"`
			Stats struct {
				Available int64 `json:"max_avail"`
				Quota     int64 `json:"quota_bytes"`
				Stored    int64 `json:"stored"`
			} `json:"stats"`
		} `json:"pools"`
	}](s.as(s.user, secrets).ceph(ctx, "df", "detail", "--format", "json"))
	if err != nil {
		return 0, 0, err
	}
	name := cmp.Or(s.dataPool, s.pool)
	for _, pool := range usage.Pools {
		if stats := pool.Stats; pool.Name == name && stats.Quota > 0 {
			return max(0, min(stats.Available, stats.Quota-stats.Stored)), stats.Stored, nil
		} else if pool.Name == name {
			return stats.Available, stats.Stored, nil
		}
	}
	return 0, 0, fault.Unavailable.Errorf("`ceph df` has no figures for the pool %s; "+
		"check that it exists and that a manager runs", name)
}
