package pathstore

import (
	"context"
	"slices"

	"github.com/hawser-csi/hawser/pkg/backends"
)

// needPasses reports whether a source is a directory that may be in use, and whose copy must show one instant.
func needPasses(transfers []transfer) bool {
	first := transfers[0]
	return first.live && slices.ContainsFunc(transfers, transfer.isDirectory) && (len(transfers) > 1 || !first.fuzzy)
}

// captureTrees is capture for the sources that needPasses selects.
func (s openStore) captureTrees(
	ctx context.Context, handle string, writers backends.Writers, prepare func() error, transfers []transfer,
) error {
	return s.captureWhole(ctx, handle, writers, prepare, transfers)
}
