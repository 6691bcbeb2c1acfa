// Package wellknown holds the names that Hawser's programs and its chart must agree on. It links no client.
package wellknown

// The drivers' names.
const (
	NetworkDriver = "csi.hawser.io"
	LocalDriver   = "local.csi.hawser.io"
)

// IsDriver reports whether a driver's name is one of Hawser's.
func IsDriver(name string) bool { return name == NetworkDriver || name == LocalDriver }

// TopologyKey names the node that has a local volume.
const TopologyKey = LocalDriver + "/node"

// The labels of the chart's objects. Any tenant can set these, so trust them only in the release's namespace.
const (
	NameLabel      = "app.kubernetes.io/name"
	ComponentLabel = "app.kubernetes.io/component"
	// AppName is the value of NameLabel.
	AppName = "hawser"
)

// Label selectors for all of the chart's objects, for its controller pods, and for every pod that runs a driver.
const (
	ReleaseSelector       = NameLabel + "=" + AppName
	ControllerPodSelector = ReleaseSelector + "," + ComponentLabel + "=controller"
	DriverPodsSelector    = ReleaseSelector + "," + ComponentLabel + " in (node,controller)"
)

// The Secrets that hawser-operator keeps in the release's namespace, unless the chart's values name others.
const (
	AuthoritySecret  = "hawser-authority"
	NodeSecret       = "hawser-node-tls"
	ControllerSecret = "hawser-controller-tls"
)

// PromoteStandby is the annotation with which a claim lets failover promote its standby.
const PromoteStandby = "csi.hawser.io/promote-standby"

// PromotionsNamespace has the journals of the operator's promotions. In the release's namespace, the right to list
// them would be the right to read every Secret there.
const PromotionsNamespace = "hawser-promotions"

// ProvisionedBy is the annotation in which Kubernetes names the provisioner that made a PersistentVolume.
const ProvisionedBy = "pv.kubernetes.io/provisioned-by"
