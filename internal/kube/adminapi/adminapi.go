// Package adminapi is what `kubectl hawser status` and `orphans`, and the chart's test, ask a server.
//
// A server answers on its CSI socket, where `hawser ask` reaches it from inside its pod. Messages are JSON.
// A controller asks its nodes, and answers for them too.
package adminapi

import "time"

// Service is the name of the gRPC service.
const Service = "hawser.v1.Operator"

// Method is the name of one of the service's methods.
type Method string

// The methods. Their names on the wire do not change, since the plugin is upgraded apart from the chart.
const (
	// GetStatus takes a list of Class, and gives a Status.
	GetStatus Method = "GetStatus"
	// ListInventory takes nothing, and gives an Inventory.
	ListInventory Method = "ListHoldings"
	// DescribeItems takes a DescribeRequest, and gives its items with their details.
	DescribeItems Method = "DescribeHoldings"
	// DeleteItem takes a DeleteRequest. The caller must have checked that nothing refers to the item.
	DeleteItem Method = "DeleteHolding"
)

// Path returns the method's full name in gRPC.
func (m Method) Path() string { return "/" + Service + "/" + string(m) }

// StatusPath is where the HTTP endpoint gives the stores and the classes of a Status, which name no volume.
// Its Nodes have no Status of their own there.
const StatusPath = "/v1/status"

// Class is a StorageClass.
type Class struct {
	Name         string            `json:"name"`
	Parameters   map[string]string `json:"parameters"`
	MountOptions []string          `json:"mountOptions"`
}

// Status is what one server sees.
type Status struct {
	Stores []Store `json:"stores"`
	// Classes maps the name of each class in the request to its error, which is empty for a valid class.
	Classes map[string]string `json:"classes"`
	// Problems are the faults of the volumes that the server has staged.
	Problems []Problem `json:"problems,omitempty"`
	Work     []Work    `json:"work,omitempty"`
	// Filesystems are the staged volumes that pods can write files to.
	Filesystems []Filesystem `json:"filesystems,omitempty"`
	// Certificate says what is wrong with the server's certificate for the channel, if anything is.
	Certificate string `json:"certificate,omitempty"`
	// Channel is nil unless the server is a controller with peers.
	Channel *Channel `json:"channel,omitempty"`
	// Standbys is nil unless the server is a controller of local stores.
	Standbys *Standbys `json:"standbys,omitempty"`
}

// Channel is a controller's view of its nodes.
type Channel struct {
	// Lookup says why a name in peers.addresses could not be resolved.
	Lookup string `json:"lookup,omitempty"`
	// Nodes has one entry for each address.
	Nodes []Node `json:"nodes"`
}

// Node is the server at one address.
type Node struct {
	// Address is an IP address and a port.
	Address string `json:"address"`
	// Name is empty if the node has not answered since the controller started.
	Name string `json:"name,omitempty"`
	// Problem says why the node does not answer. It is empty if the node does.
	Problem string `json:"problem,omitempty"`
	// Failed is the step at which the Problem arose.
	Failed Step `json:"failed,omitempty"`
	// Status is the node's own answer.
	Status *Status `json:"status,omitempty"`
}

// Step is one of the steps by which a controller gets a node's answer.
type Step string

// The steps.
const (
	// Connect fails for a closed port, and for a node that has fallen silent.
	Connect Step = ""
	// Handshake fails if either side lacks a certificate, or refuses the other's.
	Handshake Step = "handshake"
	// Call fails on a node that is connected, but does not give its Status.
	Call Step = "call"
)

// Store is a store as one server sees it.
type Store struct {
	Name    string `json:"name"`
	Backend string `json:"backend"`
	// Asked is false where another server answers for the store, or the store has no secretDir.
	Asked bool `json:"asked"`
	// Excluded means that the store's `nodes` setting leaves this node out.
	Excluded bool   `json:"excluded,omitempty"`
	Room     *int64 `json:"roomBytes,omitempty"`
	Problem  string `json:"problem,omitempty"`
}

// Full is true of a local store that can take no volume, though df may show free space.
func (s Store) Full() bool { return s.Backend == "local" && s.Room != nil && *s.Room == 0 }

// What to say of a store that is Full.
const (
	FullAdvice = "no volume can be made or grown, since all its free space is in its reserve (the chart's default is " +
		"20% of the disk) or promised to volumes; those that exist keep working"
	FullCure = "free some of the disk, or lower the store's key reserve; " +
		"by default kubelet evicts pods when 15% of its own disk is free"
)

// Problem is something wrong with a volume.
type Problem struct {
	ID      string `json:"id"`
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// Filesystem is the usage of a volume. A directory without a quota has the figures of its whole disk or export.
type Filesystem struct {
	ID        string `json:"id"`
	Used      int64  `json:"usedBytes"`
	Available int64  `json:"availableBytes"`
	// Inodes is the fraction of its inodes that is used.
	Inodes float64 `json:"inodesUsedRatio"`
}

// Work is a call, or a copy, that has not ended.
type Work struct {
	Name     string    `json:"name"`
	Subject  string    `json:"subject"`
	Began    time.Time `json:"began"`
	Progress string    `json:"progress,omitempty"`
}

// Inventory lists the volumes and snapshots in a server's stores.
type Inventory struct {
	Items []Item `json:"items"`
	// Unlisted says why each of the other stores could not be listed.
	Unlisted []string `json:"unlisted,omitempty"`
	// Searched names the nodes that gave a controller their lists.
	Searched []string `json:"searched,omitempty"`
}

// DeleteRequest names an Item.
type DeleteRequest struct {
	ID   string `json:"id"`
	Node string `json:"node,omitempty"`
}

// DescribeRequest asks for the details of items that nothing seems to refer to.
type DescribeRequest struct {
	Items []Item `json:"items"`
	// Pending are the names under which Kubernetes may be making volumes and snapshots now.
	Pending []string `json:"pending"`
}

// Item is a volume or a snapshot in an Inventory.
type Item struct {
	ID       string `json:"id"`
	Snapshot bool   `json:"snapshot"`
	Size     int64  `json:"sizeBytes"`
	// Node and Topology are empty if every node can reach the item.
	Node     string            `json:"node,omitempty"`
	Topology map[string]string `json:"topology,omitempty"`
	// Raw is true if the item is known to have been created as a raw block volume.
	Raw        bool              `json:"raw,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`

	Created time.Time `json:"created,omitzero"`
	// Claim is a namespace and a name, and Volume the name of the PersistentVolume.
	Claim  string `json:"claim,omitempty"`
	Volume string `json:"persistentVolume,omitempty"`
	Owner  Owner  `json:"owner,omitempty"`
	// Path and Alias are other names for the item, which a static volume could use.
	Path  string `json:"path,omitempty"`
	Alias string `json:"alias,omitempty"`
	// Detached is true of a standby whose volume exists, but which follows that volume no longer.
	Detached bool `json:"detached,omitempty"`
	// Kept says why the item must not be deleted. It is empty if the item may be.
	Kept string `json:"kept,omitempty"`
}

// Owner is the cluster that made an Item.
type Owner string

// The owners.
const (
	ThisCluster    Owner = "this cluster"
	AnotherCluster Owner = "another cluster"
	UnknownOwner   Owner = "unknown"
)
