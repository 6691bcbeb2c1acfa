package iscsi

import (
	"context"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
)

var (
	_ backends.ScratchKeeper = targetdStore{}
	_ backends.BackupChecker = targetdStore{}
)

const scratchPrefix = "hawser-t1-"

func (s targetdStore) ScratchPrefix() string { return scratchPrefix + s.env.ScratchOwner() }

func (s targetdStore) Scratches(ctx context.Context, secrets backends.Secrets) (handles []string, _ error) {
	all, err := s.api(secrets).volumes(ctx)
	for _, v := range all {
		if strings.HasPrefix(v.Name, s.ScratchPrefix()) {
			handles = append(handles, v.Name)
		}
	}
	return handles, err
}

// Promote makes a thin copy, since targetd cannot rename a volume.
func (s targetdStore) Promote(ctx context.Context, scratch string, req backends.CreateRequest) error {
	return s.api(req.Secrets).copy(ctx, scratch, req.Handle)
}

func (s targetdStore) CheckRoom(ctx context.Context, secrets backends.Secrets) (time.Duration, error) {
	pool, err := s.api(secrets).poolInfo(ctx)
	if err != nil {
		return 0, err
	}
	return reserve.CheckPool(s.pool, pool.available(), pool.Size)
}

// CheckBackups refuses ZFS, where targetd makes a copy from a ZFS snapshot that it removes only with the source.
func (s targetdStore) CheckBackups(ctx context.Context, secrets backends.Secrets) error {
	pool, err := s.api(secrets).poolInfo(ctx)
	if err != nil || pool.isLVM() || s.allowZFSBackups {
		return err
	}
	return fault.Precondition.Errorf("each backup would leave a ZFS snapshot in %s that targetd cannot remove, "+
		"until the pool is full; have the server destroy the snapshots named @%s*, "+
		"and then set the store's targetd.allowZFSBackups", s.pool, snapshotPrefix)
}
