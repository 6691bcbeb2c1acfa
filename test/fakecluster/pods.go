package fakecluster

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// A pod takes this long to become ready, and to stop.
const startTime, stopTime = 3 * time.Second, time.Second

func isMover(pod *corev1.Pod) bool { return pod.Labels[wellknown.NameLabel] == mover.Name }

func (c *Cluster) isUp(node string) bool {
	found := get[corev1.Node](c, "nodes/"+node)
	return found != nil && kube.Readiness(found).Status == corev1.ConditionTrue
}

func (c *Cluster) runSets() {
	for _, set := range list[appsv1.StatefulSet](c, "statefulsets/ns") {
		down := 0
		for ordinal := range *set.Spec.Replicas {
			name := fmt.Sprint(set.Name, "-", ordinal)
			pod := get[corev1.Pod](c, path.Join(pods, name))
			if pod == nil {
				c.makeReplica(set, name)
			}
			if pod == nil || !workload.IsReady(pod) {
				down++
			}
		}
		if !c.founding {
			c.MostDown = max(c.MostDown, down)
		}
		key := "poddisruptionbudgets/ns/" + set.Name
		if budget := get[policyv1.PodDisruptionBudget](c, key); budget != nil {
			if allowed := max(0, budget.Spec.MaxUnavailable.IntValue()-down); allowed != int(budget.Status.DisruptionsAllowed) {
				c.Set(key, "{status: {disruptionsAllowed: %d}}", allowed)
			}
		}
	}
}

// makeReplica makes each missing claim, and then the pod unless a claim is being deleted.
func (c *Cluster) makeReplica(set *appsv1.StatefulSet, name string) {
	pod := &corev1.Pod{ObjectMeta: *set.Spec.Template.ObjectMeta.DeepCopy(), Spec: *set.Spec.Template.Spec.DeepCopy()}
	pod.Name = name
	pod.OwnerReferences = append(pod.OwnerReferences, *metav1.NewControllerRef(set, set.GroupVersionKind()))
	held := false
	for _, template := range set.Spec.VolumeClaimTemplates {
		made := template.DeepCopy()
		made.Name, made.Labels, made.Finalizers = template.Name+"-"+name, pod.Labels, []string{protection}
		if claim := c.claim(made.Name); claim == nil {
			c.create(made)
		} else if claim.DeletionTimestamp != nil {
			held = true
		}
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: made.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: template.Name, VolumeSource: source})
	}
	if !held {
		c.create(pod)
	}
}

func (c *Cluster) runScheduler() {
	for _, pod := range list[corev1.Pod](c, pods) {
		if pod.Status.Phase == "" {
			c.Set(path.Join(pods, pod.Name), "{status: {phase: Pending}}")
		}
		if pod.Spec.NodeName == "" {
			c.schedule(pod)
		}
	}
}

func (c *Cluster) schedule(pod *corev1.Pod) {
	nodes := slices.DeleteFunc(list[corev1.Node](c, "nodes"), func(node *corev1.Node) bool {
		admitted, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
		return !admitted || !c.isUp(node.Name) || node.Spec.Unschedulable && len(pod.Spec.Tolerations) == 0
	})
	var unbound []string
	load := map[string]int{}
	for _, other := range list[corev1.Pod](c, pods) {
		load[other.Spec.NodeName]++
	}
	for _, name := range kube.ClaimsOf(pod) {
		switch claim := c.claim(name); {
		case claim == nil || claim.DeletionTimestamp != nil || c.isExclusive(claim):
			return
		case claim.Status.Phase == corev1.ClaimBound:
			pv := c.volume(claim.Spec.VolumeName)
			nodes = slices.DeleteFunc(nodes, func(node *corev1.Node) bool { return pv == nil || !fit.Reaches(node, pv) })
		case claim.Spec.VolumeName != "" || claim.Annotations[volumehelpers.AnnSelectedNode] != "":
			return
		default:
			unbound = append(unbound, name)
		}
	}
	if len(nodes) == 0 {
		return
	}
	node := slices.MinFunc(nodes, func(a, b *corev1.Node) int { return load[a.Name] - load[b.Name] })
	for _, name := range unbound {
		c.Set(path.Join(claims, name), "{metadata: {annotations: {%s: %s}}}", volumehelpers.AnnSelectedNode, node.Name)
	}
	c.Set(path.Join(pods, pod.Name), "{spec: {nodeName: %s}}", node.Name)
}

func onePod(claim *corev1.PersistentVolumeClaim) bool {
	return slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod)
}

// isExclusive reports whether the scheduler would give a claim to no other pod.
func (c *Cluster) isExclusive(claim *corev1.PersistentVolumeClaim) bool {
	return onePod(claim) && slices.ContainsFunc(list[corev1.Pod](c, pods), func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName != "" && !kube.Finished(pod) && slices.Contains(kube.ClaimsOf(pod), claim.Name)
	})
}

func (c *Cluster) runKubelets() {
	for name, p := range c.running {
		if pod := get[corev1.Pod](c, path.Join(pods, name)); pod == nil || pod.UID != p.pod.UID {
			if p.gone = cmp.Or(p.gone, time.Now()); time.Since(p.gone) >= c.Linger {
				c.stop(name, p)
			}
		} else if kube.Finished(pod) {
			c.stop(name, p)
		}
	}
	for _, pod := range list[corev1.Pod](c, pods) {
		key, p := path.Join(pods, pod.Name), c.running[pod.Name]
		switch {
		case !c.isUp(pod.Spec.NodeName):
		case pod.DeletionTimestamp != nil:
			if kube.Finished(pod) {
				c.Remove(key)
			} else if c.hurry || time.Since(pod.DeletionTimestamp.Time) >= stopTime {
				c.Set(key, "{status: {phase: Failed}}")
			}
		case kube.Finished(pod):
		case p == nil:
			c.start(pod)
		case isMover(pod):
			c.copy(pod, p)
		case !workload.IsReady(pod) && (c.hurry || time.Since(p.since) >= startTime):
			c.Set(key, `{status: {conditions: [{type: Ready, status: "True"}]}}`)
		}
	}
}

func (c *Cluster) stop(name string, p *process) {
	delete(c.running, name)
	if !c.Writes || isMover(p.pod) || !c.isUp(p.pod.Spec.NodeName) {
		return
	}
	for claim, volume := range p.volumes {
		c.data[volume] += "+"
		c.Written[claim] += "+"
	}
}

// start mounts a deleted claim too, as kubelet does, for as long as that has its protection.
func (c *Cluster) start(pod *corev1.Pod) {
	p, drafted := &process{pod: pod, volumes: map[string]string{}, since: time.Now()}, map[bool]bool{}
	for _, name := range kube.ClaimsOf(pod) {
		claim := c.claim(name)
		if claim == nil || claim.Status.Phase != corev1.ClaimBound ||
			claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, protection) {
			return
		}
		for _, other := range c.running {
			if onePod(claim) && other.volumes[name] != "" {
				return
			}
		}
		p.volumes[name], drafted[c.drafted[claim.Spec.VolumeName]] = claim.Spec.VolumeName, true
	}
	if len(drafted) > 1 {
		c.t.Errorf("the pod %s started on old and new volumes: %v", pod.Name, p.volumes)
	}
	for _, other := range c.running {
		for _, volume := range other.volumes {
			c.SideBySide = c.SideBySide || !isMover(pod) && !isMover(other.pod) && drafted[!c.drafted[volume]]
		}
	}
	c.running[pod.Name] = p
	c.Set(path.Join(pods, pod.Name), "{status: {phase: Running, podIP: %s}}", pod.UID)
}

// copy plays a receiver.
func (c *Cluster) copy(pod *corev1.Pod, receiver *process) {
	command := strings.Join(pod.Spec.Containers[0].Command, " ")
	gate, gated := pod.Annotations["csi.hawser.io/final-pass"]
	if !strings.Contains(command, "--from=") || gated && gate == "" {
		return
	}
	phase := corev1.PodFailed
	for name, sender := range c.running {
		if !strings.Contains(command, "--from="+string(sender.pod.UID)+":") {
			continue
		} else if c.FailFinal > 0 && strings.Contains(command, "--final=true") {
			c.FailFinal--
			break
		}
		from, to := slices.Collect(maps.Values(sender.volumes)), slices.Collect(maps.Values(receiver.volumes))
		c.data[to[0]], phase = c.data[from[0]], corev1.PodSucceeded
		c.Set(path.Join(pods, name), "{status: {phase: Succeeded}}")
	}
	c.Set(path.Join(pods, pod.Name), "{status: {phase: %s}}", phase)
}

// serveSubresource gives a receiver's log, or evicts a pod.
func (c *Cluster) serveSubresource(w http.ResponseWriter, r *http.Request) {
	if path.Base(r.URL.Path) == "log" {
		fmt.Fprintln(w, `{"waiting": true}`)
		return
	}
	key := path.Join(pods, path.Base(path.Dir(r.URL.Path)))
	pod := get[corev1.Pod](c, key)
	if pod == nil {
		w.WriteHeader(http.StatusNotFound)
		return
	}
	budget := get[policyv1.PodDisruptionBudget](c, "poddisruptionbudgets/ns/"+pod.Labels["app"])
	if body, _ := io.ReadAll(r.Body); budget != nil && budget.Status.DisruptionsAllowed == 0 && workload.IsReady(pod) {
		w.WriteHeader(http.StatusTooManyRequests)
	} else if !strings.Contains(string(body), "dryRun") {
		c.Set(key, "{metadata: {deletionTimestamp: %q}}", time.Now().Format(time.RFC3339))
	}
}
