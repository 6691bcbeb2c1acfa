package backends

import "github.com/hawser-csi/hawser/internal/base/csiid"

// NodeSuffix ends the handles that a node-local store makes, so that a controller knows where to send their calls.
func NodeSuffix(node string) string { return csiid.NodeSuffix(node) }

// Home is the node that made a handle.
type Home = csiid.Home

// HomeOf returns the node that a handle names. The handle of an existing volume names none.
func HomeOf(handle string) (home Home, named bool) { return csiid.HomeOf(handle) }
