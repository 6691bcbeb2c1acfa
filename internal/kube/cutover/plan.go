package cutover

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	volumehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/fit"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// Request asks for a cutover of some claims of one namespace.
type Request struct {
	Kind      Kind
	Namespace string
	// Node is the node that is being drained or recovered. No volume is made there.
	Node string
	// Asked is kept in the journal for the caller, who must not trust it when it is read back.
	Asked   json.RawMessage
	Targets []Target
	// Cluster is optional. Plans that share one add up.
	Cluster *fit.Cluster
	// AwaitBudget leaves it to Run to wait for a PodDisruptionBudget that allows no eviction now.
	AwaitBudget bool
}

// Target says what a claim's new volume is to be. By default it is a copy of the old one, and like it.
type Target struct {
	Claim string
	// Node is chosen for the claim's pod if it is empty.
	Class, Node string
	Size        resource.Quantity
	// Attributes is a VolumeAttributesClass, or "none".
	Attributes     string
	AllowPlaintext bool
	// FromNode has the data of a hostPath volume.
	FromNode string

	// Source is the draft's data source. It need not exist yet.
	Source *corev1.TypedLocalObjectReference
	// SourceNode has the Source, if several nodes may have one by its name.
	SourceNode string
	// Empty asks for a volume with no data.
	Empty bool
	// Late makes the draft only after Engine.LastPass. If Node is set, the room there is taken to be set aside already.
	Late bool
	// BackTo is a volume that an earlier cutover left. Nothing is copied to it.
	BackTo string
}

// planned is what planning knows of a member beyond the journal.
type planned struct {
	*Member
	old *corev1.PersistentVolume
	// A member has either the class of a new volume, or the earlier volume to which it goes back.
	class   *storagev1.StorageClass
	earlier *corev1.PersistentVolume
}

// Plan makes a unit, and refuses what can be known not to work. It changes nothing.
func (e *Engine) Plan(ctx context.Context, r Request) (_ *Unit, err error) {
	ctx = kube.Planning(ctx)
	if r.Cluster == nil {
		if r.Cluster, err = fit.Read(ctx, e.API); err != nil {
			return nil, err
		}
	}
	u := e.newUnit(newJournal(r.Kind, r.Namespace))
	u.Node, u.Asked = r.Node, r.Asked
	var all []planned
	for _, target := range r.Targets {
		p, err := u.planMember(ctx, target, r.Cluster)
		if err != nil {
			return nil, fmt.Errorf("%s/%s: %w", r.Namespace, target.Claim, err)
		}
		u.Members, all = append(u.Members, p.Member), append(all, p)
	}
	if len(all) == 0 {
		return nil, errors.New("there is no claim")
	}
	for _, p := range all {
		if p.Back {
			err = cmp.Or(err, u.checkAllReturn(ctx, p.earlier))
		}
	}
	if err != nil {
		return nil, err
	}
	place := func(ctx context.Context) error { return u.place(ctx, all, r.Cluster) }
	if err := u.checkStop(ctx); err != nil && (!r.AwaitBudget || !errors.Is(err, ErrBudget)) {
		return nil, fmt.Errorf("in the namespace %s: %w", r.Namespace, err)
	}
	if err := steps(ctx, u.checkNameIsFree, place, u.checkDrafts, u.copier(Copier.Check)); err != nil {
		return nil, err
	}
	return u, nil
}

func (u *Unit) planMember(ctx context.Context, t Target, cluster *fit.Cluster) (p planned, err error) {
	claim, err := kube.Get(ctx, u.claims(), t.Claim)
	switch {
	case err != nil:
		return p, err
	case u.hasAny([]string{t.Claim}):
		return p, errors.New("the claim is named twice")
	case slices.Contains(claim.Finalizers, mover.Finalizer):
		return p, fmt.Errorf("the operator is promoting the claim's standby, or else a move has the claim and its "+
			"journal has been deleted; give such a move up with: kubectl hawser move -n %s %s --abort", u.Namespace, t.Claim)
	}
	if err := cmp.Or(rebind.CheckMovable(claim), rebind.CheckFinalizers(claim)); err != nil {
		return p, err
	}
	if p.old, err = kube.Get(ctx, u.API.Volumes(), claim.Spec.VolumeName); err != nil {
		return p, err
	} else if p.old.DeletionTimestamp != nil {
		return p, fmt.Errorf("the volume %s is being deleted, so the claim could not be given it back", p.old.Name)
	}
	claim.ManagedFields = nil
	p.Member = &Member{
		State: rebind.State{Saved: claim}, From: endOf(p.old), Source: t.Source, Empty: t.Empty, Late: t.Late,
		Back: t.BackTo != "", Resize: !t.Size.IsZero(), SourceNode: t.SourceNode,
	}
	if p.Back {
		if p.earlier, err = u.EarlierVolume(ctx, u.Namespace, t.Claim, t.BackTo); err != nil {
			return p, err
		} else if p.earlier.Name == p.old.Name {
			return p, fmt.Errorf("the claim is bound to %s already", p.old.Name)
		}
		p.To = endOf(p.earlier)
		return p, u.checkTemplate(ctx, p.Member)
	}
	p.To = End{Class: cmp.Or(t.Class, p.From.Class), Node: t.Node, Size: p.From.Size}
	if p.Resize {
		p.To.Size = t.Size
	}
	for _, name := range []string{t.Node, t.FromNode} {
		if name != "" && cluster.Node(name) == nil {
			return p, fmt.Errorf("there is no node %q; see kubectl get nodes", name)
		}
	}
	if err := u.planLike(ctx, p, t.FromNode); err != nil {
		return p, err
	}
	if p.class, err = u.planClass(ctx, p, t); err != nil {
		return p, err
	}
	return p, u.checkTemplate(ctx, p.Member)
}

func endOf(pv *corev1.PersistentVolume) End {
	return End{
		Volume: pv.Name, Class: pv.Spec.StorageClassName, Size: *pv.Spec.Capacity.Storage(),
		Attributes: pv.Spec.VolumeAttributesClassName,
	}
}

// IsUnplacedPath reports whether a volume is a different directory on every node.
func IsUnplacedPath(pv *corev1.PersistentVolume) bool {
	return pv.Spec.HostPath != nil && pv.Spec.NodeAffinity == nil
}

// planLike notes where the claim's pods run, and where they may run.
func (u *Unit) planLike(ctx context.Context, p planned, fromNode string) error {
	users, err := u.Binding(p.Member).Users(ctx)
	if err != nil {
		return err
	}
	var used []string
	for _, pod := range users {
		p.Like = corev1.PodSpec{
			NodeName: pod.Spec.NodeName, NodeSelector: pod.Spec.NodeSelector, Tolerations: pod.Spec.Tolerations,
			Affinity: &corev1.Affinity{NodeAffinity: cmp.Or(pod.Spec.Affinity, &corev1.Affinity{}).NodeAffinity},
		}
		p.Like.Volumes = slices.DeleteFunc(slices.Clone(pod.Spec.Volumes), func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim == nil
		})
		used = append(used, pod.Spec.NodeName)
	}
	p.From.Node = fromNode
	if fromNode != "" || !IsUnplacedPath(p.old) || !p.isCopy() {
		return nil
	} else if len(slices.Compact(used)) != 1 {
		return fmt.Errorf("the hostPath volume %s does not say which node has its data; give --from-node", p.old.Name)
	}
	p.From.Node = used[0]
	return nil
}

func (u *Unit) planClass(ctx context.Context, p planned, t Target) (*storagev1.StorageClass, error) {
	if p.To.Class == "" {
		return nil, fmt.Errorf("the volume %s has no class; give --to-class", p.old.Name)
	}
	class, err := kube.Get(ctx, u.API.Classes(), p.To.Class)
	if err != nil {
		return nil, fmt.Errorf("%w; give --to-class one from kubectl get storageclass", err)
	}
	encrypted, err := u.wasEncrypted(ctx, p.old)
	switch {
	case err != nil:
		return nil, err
	case class.Provisioner == volumehelpers.NotSupportedProvisioner && (u.Kind != Move || u.Evict):
		return nil, fmt.Errorf("the class %s makes no volumes; give --to-class", class.Name)
	case encrypted && !encrypts(class.Parameters) && !t.AllowPlaintext:
		return nil, fmt.Errorf("the volume is encrypted, and the class %s is not; give --allow-plaintext if that is meant",
			class.Name)
	case p.IsRaw() && p.isCopy() && p.To.Size.Cmp(p.From.Size) < 0:
		return nil, fmt.Errorf("a raw volume of %s does not fit in %s", &p.From.Size, &p.To.Size)
	}
	// The claim keeps its VolumeAttributesClass, unless the driver changes.
	switch had := p.Saved.Spec.VolumeAttributesClassName; {
	case t.Attributes == "none":
	case t.Attributes != "":
		p.To.Attributes = &t.Attributes
	case ptr.Deref(had, "") == "" || driverOf(p.old) == class.Provisioner:
		p.To.Attributes = had
	default:
		return nil, fmt.Errorf("the claim's VolumeAttributesClass %s is for another driver than the class %s has; "+
			"give --attributes-class one from kubectl get volumeattributesclass, or none", *had, class.Name)
	}
	return class, nil
}

func driverOf(pv *corev1.PersistentVolume) string {
	if pv == nil || pv.Spec.CSI == nil {
		return ""
	}
	return pv.Spec.CSI.Driver
}

// checkTemplate refuses a volume in place of which a StatefulSet would make an empty one.
func (u *Unit) checkTemplate(ctx context.Context, m *Member) error {
	replica, err := workload.ReplicaOf(ctx, u.API, u.Namespace, m.Name())
	if replica == nil {
		return err
	}
	const remake = "first remove it with kubectl delete --cascade=orphan, which keeps its pods and claims, " +
		"and make it again with a template that suits"
	switch stays := u.Evict && replica.Running(); {
	case (m.Resize || stays) && replica.Outgrows(m.To.Size):
		return fmt.Errorf("the StatefulSet %s asks for %s, so it would make an empty claim and not take a volume of %s; "+
			"ask for more, or %s", replica.Set.Name, replica.Template.Spec.Resources.Requests.Storage(), &m.To.Size, remake)
	case stays && !replica.Takes(m.To.Size, m.To.Attributes):
		return fmt.Errorf("the StatefulSet %s asks for another VolumeAttributesClass, so it would make an empty claim; "+
			"scale it down (%s), or %s", replica.Set.Name, replica.HowToStop(), remake)
	}
	return nil
}

// wasEncrypted asks the class too, since other drivers leave no sign in a volume's attributes.
func (u *Unit) wasEncrypted(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	if attributes := cmp.Or(pv.Spec.CSI, &corev1.CSIPersistentVolumeSource{}).VolumeAttributes; encrypts(attributes) {
		return true, nil
	} else if pv.Spec.StorageClassName == "" {
		return false, nil
	}
	class, err := kube.Find(ctx, u.API.Classes(), pv.Spec.StorageClassName)
	return class != nil && encrypts(class.Parameters), err
}

// encrypts knows Hawser's key, which many drivers share, Portworx's "secure",
// and the likes of "disk-encryption-kms-key".
func encrypts(parameters map[string]string) bool {
	for key, value := range parameters {
		key, value = strings.ToLower(strings.TrimSpace(key)), strings.ToLower(strings.TrimSpace(value))
		off := slices.Contains([]string{"", "false", "no", "off", "0"}, value)
		if !off && (key == "encrypted" || key == "secure" || strings.Contains(key, "encryption")) {
			return true
		}
	}
	return false
}

// checkStop refuses pods that cannot be stopped safely.
func (u *Unit) checkStop(ctx context.Context) error {
	if u.Evict {
		return u.checkEviction(ctx)
	}
	advice, err := u.howToStop(ctx)
	if advice.Unsafe {
		return errors.New("the claim's pods must stop for a move, but " + advice.Text)
	}
	return err
}

func (u *Unit) howToStop(ctx context.Context) (workload.Advice, error) {
	users, err := u.Users(ctx)
	if err != nil {
		return workload.Advice{}, err
	}
	return workload.HowToStop(ctx, u.API, users)
}

// checkDrafts tries each draft as a dry run. The quotas are added up, since a dry run counts only its own claim.
func (u *Unit) checkDrafts(ctx context.Context) error {
	members := only(u.Members, func(m *Member) bool { return !m.Back })
	needs := corev1.ResourceList{}
	add := func(name string, amount resource.Quantity) {
		sum := needs[corev1.ResourceName(name)]
		sum.Add(amount)
		needs[corev1.ResourceName(name)] = sum
	}
	for _, m := range members {
		if _, err := u.claims().Create(ctx, u.draftClaim(m), kube.DryRun); err != nil {
			return fmt.Errorf("the cluster would refuse the claim for the new volume: %w", err)
		}
		add("count/persistentvolumeclaims", resource.MustParse("1"))
		for _, scope := range []string{"", m.To.Class + ".storageclass.storage.k8s.io/"} {
			add(scope+"requests.storage", m.To.Size)
			add(scope+"persistentvolumeclaims", resource.MustParse("1"))
		}
	}
	if len(members) < 2 {
		return nil
	}
	quotas, err := kube.All[corev1.ResourceQuota](ctx, u.API.CoreV1().ResourceQuotas(u.Namespace))
	for _, quota := range quotas {
		for name, need := range needs {
			limit, limited := quota.Status.Hard[name]
			sum := quota.Status.Used[name].DeepCopy()
			if sum.Add(need); limited && quota.Spec.ScopeSelector == nil && sum.Cmp(limit) > 0 {
				return fmt.Errorf("the new volumes are made beside the old ones, so raise %s in the ResourceQuota %s "+
					"from %s to %s for that time", name, quota.Name, &limit, &sum)
			}
		}
	}
	return err
}
