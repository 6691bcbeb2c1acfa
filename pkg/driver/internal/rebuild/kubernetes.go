package rebuild

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/apiserver"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// ownersName is a ConfigMap in the release's namespace, where no tenant can write. The key NAMESPACE is an
// administrator's, and NAMESPACE.first is the driver's. See place.
const ownersName, firstSuffix = "hawser-namespaces", ".first"

// Kubernetes is the API server, as the controller's pod reaches it.
type Kubernetes struct{ Driver, ServiceAccountDir string }

type object = map[string]any

func pathOf(namespace string, more ...string) string {
	path := "/api/v1/namespaces/" + url.PathEscape(namespace)
	for _, part := range more {
		path += "/" + url.PathEscape(part)
	}
	return path
}

// claimsIn lists, since any server between here and the API can answer a get with 404.
func (k *Kubernetes) claimsIn(ctx context.Context, namespace string) (map[string]claim, error) {
	claims := map[string]claim{}
	for c, err := range apiserver.List[claim](ctx, k.ServiceAccountDir, pathOf(namespace, "persistentvolumeclaims"), "") {
		if err != nil {
			return nil, catalog.Unreadable("the namespace's claims", err)
		}
		claims[c.Metadata.Name] = c
	}
	return claims, nil
}

// read fails if the object does not exist.
func read[T any](ctx context.Context, k *Kubernetes, path string) (none T, _ error) {
	var found *T
	if err := apiserver.Get(ctx, k.ServiceAccountDir, path, &found); err != nil || found == nil {
		return none, catalog.Unreadable(path, cmp.Or(err, errors.New("it does not exist")))
	}
	return *found, nil
}

func (k *Kubernetes) identify(ctx context.Context, namespace string) (place, error) {
	type described struct{ Metadata metadata }
	system, systemErr := read[described](ctx, k, pathOf("kube-system"))
	own, err := read[described](ctx, k, pathOf(namespace))
	return place{cluster: system.Metadata, namespace: own.Metadata}, cmp.Or(systemErr, err)
}

func (k *Kubernetes) placeOf(ctx context.Context, namespace string) (place, error) {
	p, err := k.identify(ctx, namespace)
	home, homeErr := bounded.ReadFile(filepath.Join(k.ServiceAccountDir, "namespace"), 1)
	if err := cmp.Or(err, homeErr); err != nil {
		return p, err
	}
	p.home = strings.TrimSpace(string(home))
	owners, err := read[struct{ Data map[string]string }](ctx, k, pathOf(p.home, "configmaps", ownersName))
	p.allowed, p.firstOwner = strings.TrimSpace(owners.Data[namespace]), owners.Data[namespace+firstSuffix]
	return p, err
}

// noteFirstOwner keeps other clusters' backups from a later namespace of this name, even if this namespace is deleted
// before it has any backup of its own.
func (k *Kubernetes) noteFirstOwner(ctx context.Context, q question, survey backup.Survey) error {
	foreign := func(b backup.Backup) bool { return !q.inCluster(b.Cluster, b.Created) }
	if q.firstOwner != "" || !slices.ContainsFunc(survey.Backups, foreign) {
		return nil
	}
	return k.send(ctx, http.MethodPatch, pathOf(q.home, "configmaps", ownersName),
		object{"data": object{q.Namespace + firstSuffix: q.namespace.UID}})
}

// setPlan fails with apiserver.ErrConflict if the claim has changed since it was read. No plan removes the annotation.
func (k *Kubernetes) setPlan(ctx context.Context, c claim, p plan) error {
	change := object{"uid": c.Metadata.UID, "annotations": object{planKey: nil}}
	if p != nil {
		text, _ := json.Marshal(p)
		change = object{"resourceVersion": c.Metadata.ResourceVersion, "annotations": object{planKey: string(text)}}
	}
	return k.send(ctx, http.MethodPatch, pathOf(c.Metadata.Namespace, "persistentvolumeclaims", c.Metadata.Name),
		object{"metadata": change})
}

func (k *Kubernetes) announce(ctx context.Context, req Request, chosen choice, reason string) error {
	kind, now := "Normal", time.Now()
	if chosen.passedOver {
		kind = "Warning"
	}
	return k.send(ctx, http.MethodPost, pathOf(req.Namespace, "events"), object{
		"apiVersion": "v1", "kind": "Event", "metadata": object{"name": fmt.Sprintf("%s.%x", chosen.uid, now.UnixNano())},
		"involvedObject": object{
			"apiVersion": "v1", "kind": "PersistentVolumeClaim",
			"namespace": req.Namespace, "name": req.Claim, "uid": chosen.uid,
		},
		"type": kind, "reason": reason, "message": bounded.Text(chosen.story), "source": object{"component": k.Driver},
		"count": 1, "firstTimestamp": stamp(now), "lastTimestamp": stamp(now),
	})
}

func (k *Kubernetes) send(ctx context.Context, method, path string, body object) error {
	if err := apiserver.Send(ctx, k.ServiceAccountDir, method, path, body); err != nil {
		return fmt.Errorf("%s cannot be written: %w", path, err)
	}
	return nil
}

// Subject finds the claim of a VolumeSnapshot, and what a later restore must know of it.
func (k *Kubernetes) Subject(ctx context.Context, namespace, name string) (backup.Subject, error) {
	type volumeSnapshot struct {
		Spec struct {
			Source struct{ PersistentVolumeClaimName string }
		}
	}
	snapshot, err := read[volumeSnapshot](ctx, k, fmt.Sprintf("/apis/snapshot.storage.k8s.io/v1/namespaces/%s/"+
		"volumesnapshots/%s", url.PathEscape(namespace), url.PathEscape(name)))
	source := snapshot.Spec.Source.PersistentVolumeClaimName
	if err != nil || source == "" {
		return backup.Subject{}, cmp.Or(err, errors.New("the VolumeSnapshot names no claim"))
	}
	subjects, err := k.describe(ctx, namespace, map[string]string{source: source})
	return subjects[source], err
}

// Subjects is Subject for the volumes of a VolumeGroupSnapshot, by their ids.
func (k *Kubernetes) Subjects(ctx context.Context, namespace string, ids []string) (map[string]backup.Subject, error) {
	type persistentVolume struct {
		Spec struct {
			CSI      struct{ Driver, VolumeHandle string }
			ClaimRef struct{ Namespace, Name string }
		}
		Status struct{ Phase string }
	}
	names := map[string]string{}
	for pv, err := range apiserver.List[persistentVolume](ctx, k.ServiceAccountDir, "/api/v1/persistentvolumes", "") {
		if err != nil {
			return nil, catalog.Unreadable("the PersistentVolumes", err)
		} else if csi, ref := pv.Spec.CSI, pv.Spec.ClaimRef; csi.Driver == k.Driver && pv.Status.Phase == "Bound" &&
			ref.Namespace == namespace && slices.Contains(ids, csi.VolumeHandle) {
			names[csi.VolumeHandle] = ref.Name
		}
	}
	return k.describe(ctx, namespace, names)
}

// describe returns a Subject in place of each claim's name.
func (k *Kubernetes) describe(
	ctx context.Context, namespace string, names map[string]string,
) (map[string]backup.Subject, error) {
	claims, claimsErr := k.claimsIn(ctx, namespace)
	p, err := k.identify(ctx, namespace)
	if err = cmp.Or(claimsErr, err); err != nil {
		return nil, err
	}
	subjects := map[string]backup.Subject{}
	for key, name := range names {
		s, c := backup.Subject{Namespace: namespace, Claim: name}, claims[name]
		if s.Cluster, s.NamespaceUID = p.cluster.UID, p.namespace.UID; c.beganEmpty() {
			s.BeganEmpty = c.Metadata.CreationTimestamp
		}
		for member := range c.plan() {
			other, exists := claims[member]
			s.Waiting = s.Waiting || exists && other.Spec.VolumeName == ""
		}
		subjects[key] = s
	}
	return subjects, nil
}
