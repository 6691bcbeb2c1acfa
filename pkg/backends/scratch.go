package backends

import "context"

// ScratchKeeper is a Snapshotter whose data only a node can reach, so that it is no Exporter or Importer itself.
// The driver copies the data through a scratch volume: a volume of the driver's own, which it connects to a node as a
// raw device. Create, Attach, Connect and Delete take a scratch volume like any other, and Volumes leaves it out.
//
// Delete must be able to remove a scratch volume whose node has died. An Attacher gets a Detach first.
type ScratchKeeper interface {
	Snapshotter
	RoomChecker
	// ScratchPrefix starts the handle of each scratch volume, and of nothing else. It includes Env.ScratchOwner.
	// The driver adds ScratchSuffixLength lower-case letters and digits.
	ScratchPrefix() string
	// Scratches returns the handles that have that prefix.
	Scratches(ctx context.Context, secrets Secrets) ([]string, error)
	// Promote makes the requested volume from a detached scratch volume. The two must not share an id, since
	// another controller may be deleting the scratch volume.
	// The volume must appear in one step, finished, since the driver takes its existence to mean that it is whole.
	// A device has the requested size already. A filesystem that the store mounts itself may have to grow.
	Promote(ctx context.Context, scratch string, req CreateRequest) error
}

// ScratchSuffixLength is what ScaleIO's names have room for.
const ScratchSuffixLength = 22

// ScratchOwner returns six characters that stand for the cluster, the store and the installation.
// The driver deletes the scratch volumes that it does not use, so it must not see those of another installation.
func (e Env) ScratchOwner() string { return e.Digest("scratch " + e.Store + " " + e.Installation)[:6] }
