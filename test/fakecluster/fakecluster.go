// Package fakecluster adds to package fakeapi the parts of a cluster that act on claims and pods: the volume
// controllers, a provisioner of local volumes, the scheduler, kubelets, StatefulSets and evictions.
// Each volume's data is a string. Use it under testing/synctest, since pods take seconds to start and to stop.
package fakecluster

import (
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// Namespace has every pod and claim.
const Namespace = "ns"

// Class is the class of the local volumes.
const Class = "local"

const (
	claims, volumes, pods = "persistentvolumeclaims/ns", "persistentvolumes", "pods/ns"
	protection            = "kubernetes.io/pvc-protection"
)

// Cluster takes the server's hooks for itself. Set its fields while no request is in flight.
type Cluster struct {
	*fakeapi.Server
	// Before sees each request first, as the server's own hook would.
	Before func(fakeapi.Request) error
	// Snapshots has the data of each VolumeSnapshot. A claim from any other snapshot waits.
	Snapshots map[string]string
	// Writes has each pod add to the data of its volumes as it stops. Written is what each claim should then hold.
	Writes  bool
	Written map[string]string
	// FailFinal is how many final passes are still to fail.
	FailFinal int
	// Linger is how long containers run after their pod has been forced away.
	Linger time.Duration

	// MostDown is the most replicas of one StatefulSet that have been down at once.
	MostDown int
	// SideBySide means that a pod has run on a draft's volume while another ran on an old volume.
	SideBySide bool

	t    *testing.T
	data map[string]string
	// drafted has the volumes that were made for drafts.
	drafted map[string]bool
	running map[string]*process
	cache   map[string]cached
	// The controllers last ran at this version and time.
	seen   string
	seenAt time.Time
	// hurry makes pods take no time, and founding lets a StatefulSet have empty volumes.
	hurry, founding bool
}

// process is a pod that a kubelet has started.
type process struct {
	pod     *corev1.Pod
	volumes map[string]string // by claim
	since   time.Time
	// gone is when the pod was first missed.
	gone time.Time
}

type cached struct {
	version string
	object  any
}

// New makes a cluster of ready nodes, each with 10Gi of room.
func New(t *testing.T, nodes ...string) *Cluster {
	c := &Cluster{
		Server: fakeapi.New(t), t: t, Snapshots: map[string]string{}, Written: map[string]string{},
		data: map[string]string{}, drafted: map[string]bool{}, running: map[string]*process{}, cache: map[string]cached{},
	}
	c.Set("namespaces/ns", `{metadata: {creationTimestamp: "1999-01-01T00:00:00Z"}}`)
	c.Set("storageclasses/"+Class, "{provisioner: %s, volumeBindingMode: WaitForFirstConsumer}", wellknown.LocalDriver)
	for _, node := range nodes {
		c.AddNode(node)
	}
	c.Server.Before = func(r fakeapi.Request) error {
		c.reconcile()
		if c.Before != nil {
			if err := c.Before(r); err != nil {
				return err
			}
		}
		// The server removes a deleted pod at once, so its containers end first.
		if r.Verb == "delete" && r.Resource == "pods" && !r.DryRun && c.NodeOf(r.Name) != "" && c.isUp(c.NodeOf(r.Name)) {
			c.Set(r.Key(), "{status: {phase: Failed}}")
		}
		return nil
	}
	c.After = func(r fakeapi.Request) {
		if r.Verb == "create" && r.Resource == "persistentvolumeclaims" {
			c.Set(r.Key(), "{metadata: {finalizers: [%s]}, status: {phase: Pending}}", protection)
		}
	}
	c.Proxy = http.HandlerFunc(c.serveSubresource)
	return c
}

// AddNode adds one like those of New.
func (c *Cluster) AddNode(node string) {
	c.Set("nodes/"+node, `{metadata: {labels: {%s: %s, %s: %[2]s}}, status: {allocatable: {pods: 99, cpu: 2},
		conditions: [{type: Ready, status: "True"}]}}`, wellknown.TopologyKey, node, corev1.LabelHostname)
	c.Set("csistoragecapacities/hawser/"+node, `{storageClassName: %s, capacity: 10Gi,
		nodeTopology: {matchLabels: {%s: %s}}}`, Class, wellknown.TopologyKey, node)
}

// StatefulSet starts one whose pods have a claim of 1Gi for each template. Each claim's data is its name.
// Each pod goes to the node that has the fewest.
func (c *Cluster) StatefulSet(name string, replicas int, templates ...string) {
	var texts []string
	for _, template := range templates {
		texts = append(texts, fmt.Sprintf(`{metadata: {name: %s}, spec: {storageClassName: %s,
			accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`, template, Class))
	}
	c.Set("statefulsets/ns/"+name, `{spec: {replicas: %d, volumeClaimTemplates: [%s],
		template: {metadata: {labels: {app: %s}}}}}`, replicas, strings.Join(texts, ","), name)
	c.founding = true
	c.Settle()
	c.founding = false
}

// Budget gives a StatefulSet a PodDisruptionBudget.
func (c *Cluster) Budget(set string, maxUnavailable int) {
	c.Set("poddisruptionbudgets/ns/"+set, "{spec: {maxUnavailable: %d, selector: {matchLabels: {app: %s}}}}",
		maxUnavailable, set)
	c.Settle()
}

// Lose stops a node's kubelet.
func (c *Cluster) Lose(node string) {
	c.Set("nodes/"+node, "{status: {conditions: [{type: Ready, status: Unknown}]}}")
}

// Settle lets the cluster do all that it would do by itself.
func (c *Cluster) Settle() {
	c.hurry, c.seen = true, ""
	c.reconcile()
	c.hurry = false
}

// VolumeOf returns the name of a claim's volume, or "".
func (c *Cluster) VolumeOf(claim string) string {
	if found := c.claim(claim); found != nil {
		return found.Spec.VolumeName
	}
	return ""
}

// DataOf returns the data of a claim's volume.
func (c *Cluster) DataOf(claim string) string { return c.data[c.VolumeOf(claim)] }

// DataIn returns the data of a volume, or "" if that has been deleted.
func (c *Cluster) DataIn(volume string) string { return c.data[volume] }

// NodeOf returns the node on which a pod runs, or "".
func (c *Cluster) NodeOf(pod string) string {
	if p := c.running[pod]; p != nil {
		return p.pod.Spec.NodeName
	}
	return ""
}

func (c *Cluster) reconcile() {
	for c.seen != c.Version("") || !c.seenAt.Equal(time.Now()) {
		c.seen, c.seenAt = c.Version(""), time.Now()
		c.runKubelets()
		c.runVolumes()
		c.runSets()
		c.runScheduler()
	}
}

// get returns an object that the caller must not change, or nil.
func get[T any](c *Cluster, key string) *T {
	version := c.Version(key)
	if entry, found := c.cache[key]; !found || entry.version != version {
		c.cache[key] = cached{version, fakeapi.Get[T](c.Server, key)}
	}
	object, _ := c.cache[key].object.(*T)
	return object
}

func list[T any](c *Cluster, prefix string) (all []*T) {
	for _, key := range c.Keys(prefix) {
		all = append(all, get[T](c, key))
	}
	return all
}

func (c *Cluster) claim(name string) *corev1.PersistentVolumeClaim {
	return get[corev1.PersistentVolumeClaim](c, path.Join(claims, name))
}

func (c *Cluster) volume(name string) *corev1.PersistentVolume {
	return get[corev1.PersistentVolume](c, path.Join(volumes, name))
}

type object interface {
	runtime.Object
	metav1.Object
}

func (c *Cluster) create(o object) {
	o.SetNamespace(Namespace)
	o.SetCreationTimestamp(metav1.Now())
	c.Put(o)
}
