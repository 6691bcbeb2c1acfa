package failover

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

const (
	driver = wellknown.NetworkDriver
	after  = 5 * time.Second
	// lost is the node that has the pods.
	lost = "node0"
	// controlPlane has a clock too.
	controlPlane = "control plane"
	jobFinalizer = "batch.kubernetes.io/job-tracking"
)

// world plays Kubernetes' controllers and the driver, on the clock of testing/synctest. It detaches as they do,
// and fails the test if the order of the steps is wrong. test/cluster runs a failover on the real thing.
type world struct {
	t   *testing.T
	api *fakeapi.Server
	mu  sync.Mutex

	// A test may edit these objects until the first controller starts, when they go to the API server.
	pods        []corev1.Pod
	volumes     map[string]*corev1.PersistentVolume // a claim, its volume and their handle have one name
	attachments map[string]*storagev1.VolumeAttachment

	silent, renewed map[string]time.Time
	skew            map[string]time.Duration // of each node's clock
	// stale is whether the lost node has mounts left, and fenceError what the driver's detach answers.
	stale      bool
	fenceError string
	// intercept sees each request that a step makes, and may fail it.
	intercept func() error
	// probePort turns the probes on, and answer is what a node does with one. It is nil for a node that accepts it.
	probePort int
	answer    map[string]error
	// renewEvery is the kubelets' interval.
	renewEvery time.Duration
	// deleted is the pod of the latest deletion.
	deleted  *corev1.Pod
	registry *prometheus.Registry
}

func newWorld(t *testing.T, nodes int) *world {
	w := &world{
		t: t, api: fakeapi.New(t), silent: map[string]time.Time{}, renewed: map[string]time.Time{}, stale: true,
		volumes: map[string]*corev1.PersistentVolume{}, attachments: map[string]*storagev1.VolumeAttachment{},
		answer: map[string]error{}, renewEvery: 10 * time.Second,
	}
	w.api.Before, w.api.After = w.before, w.after
	for i := range nodes {
		w.setReady(fmt.Sprint("node", i), corev1.ConditionTrue)
		w.api.Set(fmt.Sprint("nodes/node", i), "{status: {addresses: [{type: InternalIP, address: node%d}]}}", i)
	}
	w.api.Set("pods/kube-system/hawser-node", `{metadata: {labels: {%s: hawser, %s: node}}, status: {podIP: 192.0.2.1},
		spec: {nodeName: %s, containers: [{ports: [{name: %s}]}]}}`,
		wellknown.NameLabel, wellknown.ComponentLabel, lost, portName)
	return w
}

// locked changes the world, and lets Kubernetes react.
func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
	w.detach()
}

func (w *world) node() *corev1.Node { return fakeapi.Get[corev1.Node](w.api, "nodes/"+lost) }

func (w *world) setReady(name string, status corev1.ConditionStatus) {
	w.locked(func() {
		at := time.Now()
		if status == corev1.ConditionUnknown {
			at = at.Add(w.skew[controlPlane])
		} else {
			delete(w.silent, name)
		}
		w.api.Set("nodes/"+name, "{status: {conditions: [{type: Ready, status: %q, lastTransitionTime: %q}]}}",
			status, at.Format(time.RFC3339))
	})
}

func (w *world) silence(names ...string) {
	w.locked(func() {
		for _, name := range names {
			w.silent[name] = time.Now()
		}
	})
}

// lose returns when Kubernetes has noticed that the nodes are silent.
func (w *world) lose(names ...string) {
	w.silence(names...)
	time.Sleep(50 * time.Second)
	for _, name := range names {
		w.setReady(name, corev1.ConditionUnknown)
	}
}

func inUseName(claim string) corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + claim)
}

// addPod puts a StatefulSet's pod on the lost node, with volumes that fence. The result is valid until the next.
func (w *world) addPod(name string, claims ...string) *corev1.Pod {
	pod := corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Namespace: "db", UID: types.UID(name),
			OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Controller: new(true)}},
		},
		Spec: corev1.PodSpec{NodeName: lost},
	}
	for _, claim := range claims {
		source := corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
		if w.volumes[claim] != nil {
			continue
		}
		w.volumes[claim] = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: claim}}
		w.volumes[claim].Spec.ClaimRef = &corev1.ObjectReference{Namespace: "db", Name: claim}
		w.volumes[claim].Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: claim}
		w.attachments[claim] = &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: fencing.AttachmentName(claim, driver, lost), UID: types.UID(claim)},
			Spec:       storagev1.VolumeAttachmentSpec{Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &claim}},
			Status: storagev1.VolumeAttachmentStatus{
				Attached: true, AttachmentMetadata: map[string]string{fencing.FencesKey: "true"},
			},
		}
	}
	w.pods = append(w.pods, pod)
	return &w.pods[len(w.pods)-1]
}

// publish gives the API server the objects that the test has prepared.
func (w *world) publish() {
	node := w.node()
	for claim, volume := range w.volumes {
		w.api.Put(volume)
		w.api.Put(w.attachments[claim])
		w.api.Set("persistentvolumeclaims/db/"+claim, "{spec: {volumeName: %s}}", claim)
		node.Status.VolumesInUse = append(node.Status.VolumesInUse, inUseName(claim))
	}
	w.api.Put(node)
	for i := range w.pods {
		w.api.Put(&w.pods[i])
	}
	w.pods, w.volumes, w.attachments = nil, nil, nil
}

// lead runs a controller until stop, or the test's end.
func (w *world) lead() (stop func()) { return w.leadAfter(0) }

// leadAfter runs a controller that stands by at first.
func (w *world) leadAfter(standBy time.Duration) (stop func()) {
	w.locked(w.publish)
	w.registry = prometheus.NewRegistry()
	ctx, cancel := context.WithCancel(context.Background())
	client, err := kube.NewClient(w.api.Config())
	if err != nil {
		w.t.Fatal(err)
	}
	options := Options{After: after, ProbePort: w.probePort, Namespace: "kube-system"}
	c := New(ctx, client, informer.Nodes(ctx, client), options, w.registry)
	c.dial = w.dial
	c.isStaged = func(context.Context, string, string, string) (bool, error) {
		w.mu.Lock()
		defer w.mu.Unlock()
		return w.stale, nil
	}
	var running sync.WaitGroup
	running.Go(func() { c.Observe(ctx) })
	running.Go(func() {
		time.Sleep(standBy)
		c.Run(ctx)
	})
	if w.probePort != 0 { // otherwise nothing watches the leases, and it is enough to renew them as they are read
		running.Go(func() { wait.UntilWithContext(ctx, func(context.Context) { w.locked(w.renewLeases) }, time.Second) })
	}
	stop = func() {
		cancel()
		running.Wait()
		time.Sleep(2 * requestTime) // an informer's request may be in flight, and time stops when the test ends
		synctest.Wait()
	}
	w.t.Cleanup(stop)
	return stop
}

// fail loses the node under a controller that has led for a while.
func (w *world) fail() {
	w.lead()
	time.Sleep(time.Minute)
	w.lose(lost)
}

// state sums up the lost node: its pods, its attachments, and whether it is tainted.
func (w *world) state() string {
	var words []string
	for _, pod := range fakeapi.List[corev1.Pod](w.api, "pods") {
		if pod.Spec.NodeName == lost && pod.Name != "hawser-node" {
			words = append(words, "pod/"+pod.Name)
		}
	}
	for claim := range w.attached() {
		words = append(words, "volume/"+claim)
	}
	if w.tainted() {
		words = append(words, "tainted")
	}
	slices.Sort(words)
	return strings.Join(words, " ")
}

// attached returns the keys of the VolumeAttachments, by claim.
func (w *world) attached() map[string]string {
	keys := map[string]string{}
	for _, attachment := range fakeapi.List[storagev1.VolumeAttachment](w.api, "volumeattachments") {
		keys[*attachment.Spec.Source.PersistentVolumeName] = "volumeattachments/" + attachment.Name
	}
	return keys
}

func (w *world) tainted() bool { return slices.Contains(w.node().Spec.Taints, taint) }

func (w *world) wantAfter(wait time.Duration, want string) {
	w.t.Helper()
	time.Sleep(wait)
	synctest.Wait()
	if got := w.state(); got != want {
		w.t.Fatalf("the node has %q, want %q", got, want)
	}
}

func (w *world) wantEvent(about, why, words string) {
	w.t.Helper()
	var all []string
	count := 0
	for _, e := range fakeapi.List[corev1.Event](w.api, "events") {
		all = append(all, e.InvolvedObject.Name+" "+e.Reason+": "+e.Message)
		if e.InvolvedObject.Name == about && e.Reason == why && strings.Contains(e.Message, words) {
			count++
		}
	}
	if count != 1 {
		w.t.Errorf("%s has %d events %s with %q, want 1:\n%s", about, count, why, words, strings.Join(all, "\n"))
	}
}

func (w *world) used(claim string) bool {
	return slices.ContainsFunc(fakeapi.List[corev1.Pod](w.api, "pods"), func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName == lost && !kube.Finished(pod) && slices.Contains(kube.ClaimsOf(pod), claim)
	})
}

func (w *world) inUse(claim string) bool {
	return slices.Contains(w.node().Status.VolumesInUse, inUseName(claim))
}

// detach is the work of Kubernetes and the attacher.
func (w *world) detach() {
	for claim, key := range w.attached() {
		switch {
		case w.used(claim) || w.inUse(claim):
		case w.fenceError != "":
			w.api.Set(key, "{status: {detachError: {message: %q}}}", w.fenceError)
		default:
			w.api.Remove(key)
		}
	}
}

// requestTime moves the clock, since the recorder names events after the time.
const requestTime = time.Millisecond

func (w *world) before(r fakeapi.Request) error {
	time.Sleep(requestTime)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.intercept != nil && r.Verb != "watch" && r.Resource != "events" {
		if err := w.intercept(); err != nil {
			return err
		}
	}
	switch {
	case r.Resource == "leases":
		w.renewLeases()
	case r.Resource == "pods" && r.Verb == "delete":
		w.deleted = fakeapi.Get[corev1.Pod](w.api, r.Key())
		if !w.tainted() && len(kube.ClaimsOf(w.deleted)) > 0 {
			w.t.Errorf("the pod %s was deleted from a node that its replacement could land on", r.Name)
		}
		if kube.Finished(w.deleted) { // only then does a Job that waits for its pod to fail remove its finalizer
			w.deleted.Finalizers = slices.DeleteFunc(w.deleted.Finalizers, func(f string) bool { return f == jobFinalizer })
			w.api.Put(w.deleted)
		}
	}
	return nil
}

func (w *world) renewLeases() {
	for _, key := range w.api.Keys("nodes") {
		name := strings.TrimPrefix(key, "nodes/")
		renewed := cmp.Or(w.silent[name], time.Now()).Truncate(w.renewEvery)
		if !renewed.Equal(w.renewed[name]) {
			w.renewed[name] = renewed
			w.api.Set("leases/kube-node-lease/"+name, "{spec: {renewTime: %q, leaseDurationSeconds: %d}}",
				renewed.Add(w.skew[name]).Format(metav1.RFC3339Micro), 4*w.renewEvery/time.Second)
		}
	}
}

func (w *world) after(r fakeapi.Request) {
	w.locked(func() {
		if r.Verb == "delete" && fakeapi.Get[corev1.Pod](w.api, r.Key()) == nil { // the pod's owner replaces it
			replacement := w.deleted
			replacement.UID, replacement.DeletionTimestamp, replacement.Spec.NodeName = replacement.UID+"2", nil, ""
			replacement.Status.Phase = corev1.PodPending
			w.api.Put(replacement)
		}
		for claim := range w.attached() {
			if w.used(claim) && !w.inUse(claim) {
				w.t.Errorf("the volume %s was released while a pod had it, and would be attached again", claim)
			}
		}
	})
}
