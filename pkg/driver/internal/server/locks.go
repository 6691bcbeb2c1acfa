package server

import (
	"context"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// resolveAndLock is the catalog's ResolveRef for a call that changes what the id names.
func (d *Driver) resolveAndLock(
	ctx context.Context, kind catalog.IDKind, id string, requestSecrets map[string]string,
) (*catalog.Store, backends.Ref, error) {
	s, ref, err := d.catalog.ResolveRef(ctx, kind, id, requestSecrets)
	if err != nil {
		return nil, ref, err
	}
	return s, ref, operation.Lock(ctx, id)
}
