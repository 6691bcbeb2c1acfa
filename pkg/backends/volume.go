package backends

import (
	"context"

	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// Ref names a volume, snapshot or group in a store, with the credentials to reach it.
type Ref struct {
	// Handle is at most 92 bytes when an adapter makes it, so that the id fits in 128 with any store's name.
	Handle  string
	Secrets Secrets
}

// Volume is a volume as the backend has it.
type Volume struct {
	Handle string
	Size   int64
	Format Format
	// Origin is what the volume was made from. It is nil if the backend cannot tell.
	Origin *Origin
	// Problems are the faults that the backend reports for the volume.
	Problems []Problem
	// Attributes, which only Create returns,
	// replace the class's parameters of the same keys in the volume's attributes.
	Attributes map[string]string
	// Zeroed, which only Create returns, means that an empty scratch volume reads as zeros wherever it is not written.
	// The driver reads any other through, and erases what it finds.
	Zeroed bool
}

// Format records, in letters, digits and dots, the filesystem and encryption that a volume's class chose.
// A store with the trait KeepsFormat returns the Format with the volume and with each of the volume's snapshots.
type Format string

// WithHeader is the Format of a volume that has a HeaderHandle, and of its snapshots.
// It says only that they have an encryption header.
const WithHeader Format = "header"

// HeaderNamer is a Provisioner that keeps no Format, and tells by a volume's name that it has an encryption header.
type HeaderNamer interface {
	Provisioner
	// HeaderHandle is VolumeHandle for a volume whose size on the backend includes room for that header.
	HeaderHandle(name string) string
}

// Origin holds the handle of a volume or of a snapshot in the same store. Nothing is set for an empty volume.
type Origin struct {
	Volume   string
	Snapshot string
	// Import is a digest of a source that lies elsewhere.
	Import string
}

// Provisioner is a Store that makes and deletes volumes.
type Provisioner interface {
	// VolumeHandle returns the handle that a volume of this name has, the same every time.
	VolumeHandle(name string) string
	// Volume looks a volume up, dynamic or static.
	Volume(ctx context.Context, ref Ref) (Volume, error)
	// Create makes the volume, or finishes one that is half made. It returns a finished volume as it is,
	// and the driver judges whether its size and origin fit the request.
	// An empty volume on a device must read as zeros in its first and last MiB.
	Create(ctx context.Context, req CreateRequest) (Volume, error)
	// Delete removes the volume and leaves its snapshots and clones whole. A volume in use is an ErrInUse.
	Delete(ctx context.Context, ref Ref) error
}

// CreateRequest asks for a volume.
type CreateRequest struct {
	Ref
	// Name is the name in the CSI request, for labels. It may be any text.
	Name string
	// Size is rounded as Traits asks, and is no less than the origin's.
	Size int64
	// Access is the widest of the uses asked for.
	Access Access
	// Params are the class's parameters, which Traits has accepted.
	Params *params.Set
	Claim  Claim
	Format Format
	// SmallSectors means that the filesystem to be made needs sectors of 512 bytes, if there is a choice.
	SmallSectors bool
	// Origin is set only for a Snapshotter.
	Origin Origin
	// Writers are those of Origin.Volume.
	Writers Writers
	// Contents come with Origin.Import, and only to an Importer.
	Contents *Contents
}

// PauseOrigin runs work under Writers.Pause if the origin is a volume. A snapshot has no writers.
func (r CreateRequest) PauseOrigin(work func() error) error {
	if r.Origin.Volume == "" {
		return work()
	}
	return r.Writers.Pause(work)
}

// Claim names what a volume is made for. Fields are empty when the caller does not say.
type Claim struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	// Volume is the name of the PersistentVolume.
	Volume string `json:"volume,omitempty"`
}

// Lister is a Provisioner that can list the volumes that this cluster made in the store, in any order.
type Lister interface {
	Provisioner
	Volumes(ctx context.Context, secrets Secrets) ([]Volume, error)
}

// Expander is a Provisioner that grows volumes.
type Expander interface {
	Provisioner
	// Expand grows the volume to size bytes, unless it is that large already, and returns the resulting size.
	Expand(ctx context.Context, ref Ref, size int64) (int64, error)
}

// CapacityReporter is a Provisioner that knows its free space.
type CapacityReporter interface {
	Provisioner
	// Available returns the bytes left for new volumes of a class, whose parameters Traits has accepted.
	Available(ctx context.Context, p *params.Set, secrets Secrets) (int64, error)
}

// Modifier is a Provisioner that changes the settings of a live volume.
type Modifier interface {
	Provisioner
	// Change reads mutable parameters, noting mistakes on them, and returns the function that applies them.
	// The driver calls that function only if there was no mistake.
	// It also does so after a Create whose request has mutable parameters.
	Change(p *params.Set) func(ctx context.Context, ref Ref) error
}

// Attacher is a Store that decides on the storage side which nodes may use a volume.
type Attacher interface {
	// Attach lets a node use the volume. If another node holds the volume and the two cannot share it,
	// the error is an ErrInUse that names the holder.
	// A node that the backend does not know is an ErrNotFound.
	Attach(ctx context.Context, req AttachRequest) (Attachment, error)
	// Detach withdraws the node's access, or every node's if node.Name is empty.
	// A node that has not released the volume is cut off first, and fenced says that this was needed.
	// It is not an error if the node does not hold the volume.
	Detach(ctx context.Context, ref Ref, node Node) (fenced bool, err error)
}

// AttachRequest asks that a node may use a volume.
type AttachRequest struct {
	Ref
	Node   Node
	Access Access
	// Params are the volume's attributes, which Traits has accepted.
	Params *params.Set
}

// Attachment is what the controller tells the node about an attached volume.
// Kubernetes stores it, so it must hold no secret.
type Attachment map[string]string

// GenerationKey is in the Attachment of a volume whose Traits have FencesAtConnect.
// Its value is the controller's time of the attachment, in milliseconds since 1970.
const GenerationKey = "csi.hawser.io/generation"

// Node is a node as the controller knows it. A holder is keyed by Env.Cluster and Name, since tags change.
// Where a store can only go by a tag, the driver calls Detach with each tag that the node was attached with.
type Node struct {
	Name string
	// Tags holds what each Identifier gave on that node, by key.
	Tags map[string]string
}

// Validator is a Store that can tell, with no I/O, that Connect would refuse a volume.
type Validator interface {
	// Validate gets attributes that Traits has accepted.
	Validate(handle string, attributes *params.Set) error
}
