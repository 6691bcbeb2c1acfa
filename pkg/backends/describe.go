package backends

import (
	"context"
	"time"
)

// Describer is a Lister that can help an operator to judge a volume or snapshot which nothing refers to.
type Describer interface {
	// Describe gets a handle that Volumes or Snapshots has listed.
	Describe(ctx context.Context, ref Ref) (Description, error)
}

// Description is what a store knows of a volume or snapshot, beside its size. Any field may be empty.
type Description struct {
	Claim Claim
	// Installation is that of the Env which made it.
	Installation string
	Created      time.Time
	// Attributes are those without which a PersistentVolume could not use it.
	Attributes map[string]string
	// Path is where a static volume would find it, on the node or on its server. Alias is its other name there.
	Path, Alias string
	// User names something that has it attached or open.
	User string
}
