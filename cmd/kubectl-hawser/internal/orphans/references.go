package orphans

import (
	"cmp"
	"context"
	"encoding/json"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// references are all the ways in which Kubernetes can reach a volume or a snapshot.
type references struct {
	// handles leave out the store's name, since two stores may lead to one place.
	handles map[string]bool
	// snapshots are the ids in VolumeSnapshotContents.
	snapshots map[string]bool
	// pending are the names under which the sidecars make what is not made yet.
	pending []string
	sources []volumeSource
	// noted has the sources of pods, without their reasons. The pods of a DaemonSet all have the same.
	noted map[volumeSource]bool
	// claimNames has, by namespace, the claims that exist and those that a volume still refers to.
	claimNames map[string][]string
	// released are the volumes that moves have left.
	released []*corev1.PersistentVolume
	now      bindings
	nodes    []*corev1.Node
}

// volumeSource is storage that an object describes without an id of Hawser's.
type volumeSource struct {
	// why is the reason to keep an orphan that the source reaches.
	why string
	// text is the source as JSON, and path is its directory on a node or a server.
	text, path string
	// exact means that the source does not reach what lies below its path. Many pods mount a node's root.
	exact bool
}

// handleOf returns the handle in the id of a volume, a snapshot or a standby, or "" for any other text.
func handleOf(id string) string {
	_, volume, _ := csiid.Volume.Parse(id)
	_, snapshot, _ := csiid.Snapshot.Parse(id)
	_, standby, _ := csiid.Standby.Parse(id)
	return cmp.Or(volume, snapshot, standby)
}

// refersTo lets a PersistentVolume stand for its standby. The exception is a standby that a person has named, and that
// has parted from a volume which exists. No list has that one, since it may hold writes that the volume has lost.
func (r *references) refersTo(h adminapi.Item, named bool) bool {
	if h.Detached && named {
		return r.snapshots[csiid.AnyKeeper(h.ID)]
	}
	return r.handles[handleOf(h.ID)]
}

// readReferences reads claims before volumes, so that a claim which is bound meanwhile shows in one list or the other.
func readReferences(ctx context.Context, api kube.Client) (*references, error) {
	r, all := &references{
		handles: map[string]bool{}, snapshots: map[string]bool{}, noted: map[volumeSource]bool{},
		claimNames: map[string][]string{}, now: newBindings(nil),
	}, metav1.ListOptions{}
	var contents []snapshots.Content
	var listing errgroup.Group
	listing.Go(func() (err error) {
		contents, err = snapshots.ListContents(ctx, api)
		return kube.IgnoreMissing(err) // a cluster may lack the snapshot CRDs
	})
	err := cmp.Or(kube.Each(ctx, api.Claims(""), all, r.noteClaim), kube.Each(ctx, api.Volumes(), all, r.noteVolume),
		kube.Each(ctx, api.Pods(""), all, r.notePod), kube.Each(ctx, api.CoreV1().Nodes(), all, r.noteNode), listing.Wait())
	r.noteContents(contents)
	r.now.homes = kube.IndexNodes(r.nodes)
	return r, err
}

func (r *references) noteClaim(claim *corev1.PersistentVolumeClaim) error {
	if claim.Status.Phase != corev1.ClaimBound {
		r.pending = append(r.pending, "pvc-"+string(claim.UID))
	}
	r.claimNames[claim.Namespace] = append(r.claimNames[claim.Namespace], claim.Name)
	r.now.noteClaim(claim)
	return nil
}

func (r *references) noteVolume(pv *corev1.PersistentVolume) error {
	source, dir := pv.Spec.PersistentVolumeSource, ""
	r.now.volumes[pv.Name] = pv
	if ref := pv.Spec.ClaimRef; ref != nil {
		r.claimNames[ref.Namespace] = append(r.claimNames[ref.Namespace], ref.Name)
	}
	if leftByMove(pv) {
		r.released = append(r.released, pv.DeepCopy())
	}
	switch {
	case cutover.ProvisionedID(pv) != "":
		if !leftByMove(pv) {
			r.handles[handleOf(source.CSI.VolumeHandle)] = true
		}
		return nil
	case source.CSI != nil && wellknown.IsDriver(source.CSI.Driver) && handleOf(source.CSI.VolumeHandle) != "":
		r.handles[handleOf(source.CSI.VolumeHandle)] = true
	case source.CSI != nil: // Hawser's static volumes, and those of the upstream NFS driver
		attributes := map[string]string{}
		for key, value := range source.CSI.VolumeAttributes {
			attributes[strings.ToLower(strings.TrimSpace(key))] = strings.TrimSpace(value)
		}
		if dir = cmp.Or(attributes["path"], attributes["share"]); dir != "" {
			dir = path.Join("/", dir, attributes["subdir"])
		}
	case source.HostPath != nil:
		dir = source.HostPath.Path
	case source.Local != nil:
		dir = source.Local.Path
	case source.NFS != nil:
		dir = source.NFS.Path
	}
	text, err := json.Marshal(source)
	why := "the PersistentVolume " + pv.Name + " reaches it"
	r.sources = append(r.sources, volumeSource{why: why, text: string(text), path: dir})
	return err
}

func (r *references) notePod(pod *corev1.Pod) error {
	for _, v := range pod.Spec.Volumes {
		if v.Projected != nil || v.ConfigMap != nil || v.Secret != nil || v.EmptyDir != nil ||
			v.PersistentVolumeClaim != nil {
			continue
		}
		w := volumeSource{exact: v.HostPath != nil}
		if v.HostPath != nil {
			w.path = v.HostPath.Path
		} else if v.NFS != nil {
			w.path = v.NFS.Path
		}
		text, err := json.Marshal(v.VolumeSource)
		if err != nil {
			return err
		}
		if w.text = string(text); !r.noted[w] {
			r.noted[w] = true
			w.why = "the pod " + pod.Namespace + "/" + pod.Name + " reaches it"
			r.sources = append(r.sources, w)
		}
	}
	return nil
}

func (r *references) noteNode(node *corev1.Node) error {
	r.nodes = append(r.nodes, node)
	text, err := json.Marshal([]any{node.Status.VolumesInUse, node.Status.VolumesAttached})
	r.sources = append(r.sources, volumeSource{why: "the node " + node.Name + " still has it", text: string(text)})
	return err
}

func (r *references) noteContents(contents []snapshots.Content) {
	for _, content := range contents {
		if id := content.ID(); id != "" {
			r.handles[handleOf(id)], r.snapshots[csiid.AnyKeeper(id)] = true, true
		} else {
			r.pending = append(r.pending, "snapshot-"+string(content.Spec.VolumeSnapshotRef.UID))
		}
	}
}

// digest is the part of a handle that nothing else has, and that survives in the names of files and devices.
var digest = regexp.MustCompile(`[a-z0-9]{24,}`)

// reasonToKeep errs towards keeping: it compares paths whatever their node or server.
func (r *references) reasonToKeep(h adminapi.Item) string {
	mark := cmp.Or(digest.FindString(handleOf(h.ID)), handleOf(h.ID))
	i := slices.IndexFunc(r.sources, func(w volumeSource) bool {
		return strings.Contains(w.text, mark) || h.Alias != "" && strings.Contains(w.text, h.Alias) ||
			h.Path != "" && w.path != "" && (within(w.path, h.Path) || !w.exact && within(h.Path, w.path))
	})
	if i < 0 || h.Detached { // whose volume is what the source reaches
		return ""
	}
	return r.sources[i].why
}

func within(inner, outer string) bool {
	rest, below := strings.CutPrefix(path.Clean(inner), strings.TrimSuffix(path.Clean(outer), "/"))
	return below && (rest == "" || rest[0] == '/')
}
