package recovery

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Standby is the kind of Point that is on another node, and goes on changing until it is sealed.
const Standby Kind = "standby"

// Standbys reaches the standbys through Hawser's controllers.
type Standbys struct {
	API kube.Client
	// Namespace is that of the release.
	Namespace string
	Ask       driverpod.Asker
	// Lost names a node whose controller is not asked, since Kubernetes may still show it as running.
	Lost string
}

// askLimit is for each controller, so that one that hangs leaves the next its time.
const askLimit = 20 * time.Second

// Call asks the controllers in turn, until one succeeds.
func (s Standbys) Call(
	ctx context.Context, method adminapi.Method, request adminapi.StandbyRequest,
) (answer adminapi.Standbys, failure error) {
	selected := metav1.ListOptions{LabelSelector: wellknown.ControllerPodSelector}
	pods, err := kube.List[corev1.Pod](ctx, s.API.Pods(s.Namespace), selected)
	if err != nil {
		return answer, err
	}
	for _, controller := range driverpod.Running(pods, driverpod.Controller, wellknown.LocalDriver) {
		if controller.Node() == s.Lost {
			continue
		}
		limited, cancel := context.WithTimeout(ctx, askLimit)
		err := s.Ask(limited, controller, method, request, &answer)
		late := limited.Err()
		cancel()
		if err == nil {
			return answer, nil
		} else if late != nil {
			err = fmt.Errorf("%s gave no answer: %w", controller, late)
		}
		failure = cmp.Or(failure, err)
	}
	return answer, cmp.Or(failure, errors.New("no hawser-controller pod runs; see kubectl hawser status"))
}

// AddStandbys adds a Point for each set of whole standbys of the lost node's volumes.
// It says why each node that might have more gave no answer.
func (c *Catalog) AddStandbys(ctx context.Context, s Standbys) (unasked []string, _ error) {
	found, err := s.Call(ctx, adminapi.ListStandbys, adminapi.StandbyRequest{})
	indexes := map[instant]int{}
	for _, standby := range found.Copies {
		if standby.Whole && standby.Node != s.Lost {
			member := backup.Backup{
				ID: standbyID(standby.Volume), Volume: standby.Volume, SizeBytes: standby.Size,
				Created: c.Now.Add(-standby.Lag),
			}
			like := Point{Kind: Standby, Driver: wellknown.LocalDriver, Node: standby.Node, instants: map[string]string{}}
			key := instant{target: standby.Node, set: cmp.Or(standby.Set, member.ID)}
			c.join(indexes, key, like, member)
			point := &c.Points[indexes[key]]
			point.doubt, point.instants[standby.Volume] = cmp.Or(point.doubt, doubtOf(standby)), standby.InstantID
		}
	}
	return s.withoutLost(ctx, found.Unasked), err
}

// withoutLost leaves out why the lost node gave no answer. A controller that never reached it knows only its address.
func (s Standbys) withoutLost(ctx context.Context, unasked []string) []string {
	names := []string{s.Lost}
	if node, _ := kube.Find(ctx, s.API.CoreV1().Nodes(), s.Lost); node != nil { // without it there is one more warning
		for _, address := range node.Status.Addresses {
			names = append(names, address.Address)
		}
	}
	return slices.DeleteFunc(unasked, func(why string) bool {
		_, rest, _ := strings.Cut(why, "node ")
		name, _, _ := strings.Cut(strings.TrimPrefix(rest, "at "), " ")
		host, _, _ := net.SplitHostPort(name)
		return slices.Contains(names, cmp.Or(host, name))
	})
}

func doubtOf(standby adminapi.Standby) string {
	switch {
	case standby.Diverged:
		return "had stopped following its volume, which was missing, older or another. It may have data that later " +
			"backups lack, and is kept; see kubectl hawser orphans."
	case standby.LagInDoubt:
		return "is dated by that node's wall clock, since the node has booted. If the clock is wrong, so is its age."
	}
	return ""
}

func standbyID(volume string) string {
	store, handle, _ := csiid.Volume.Parse(volume)
	return csiid.Standby.Encode(store, handle)
}

// StandbySource returns the dataSource that stands for the standby of a claim's PersistentVolume.
// Its name is all that marks a member of a unit as one that is made of its standby.
func StandbySource(claim, volume string) *corev1.TypedLocalObjectReference {
	name := snapshots.Name(claim, fmt.Sprintf("-standby-%.4x", sha256.Sum256([]byte(volume))))
	return &corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: name}
}

// IsPromoted reports whether a member is made of its standby.
func IsPromoted(m *cutover.Member) bool {
	return m.Source != nil && m.Source.Name == StandbySource(m.Name(), m.From.Volume).Name
}

// standbyTarget makes the standby itself the claim's volume, which copies nothing.
func standbyTarget(pick Pick, claim *corev1.PersistentVolumeClaim, old *corev1.PersistentVolume) cutover.Target {
	target := cutover.Target{
		Claim: claim.Name, Source: StandbySource(claim.Name, old.Name), Node: pick.Point.Node, Late: true,
		SourceNode: pick.Point.Node,
	}
	// The volume may have grown, and its standby too, just before the node was lost.
	if asked, had := claim.Spec.Resources.Requests.Storage(), old.Spec.Capacity.Storage(); asked.Cmp(*had) > 0 &&
		pick.Copy.SizeBytes > had.Value() {
		target.Size = *asked
	}
	return target
}

// copyStandbys is for a pod that cannot run on its standbys' node. It has them copied to any node that suits the pod,
// and reports whether there are any. The copies stay late: until the claims are held, the node may return, and the
// standbys may then follow their volumes again.
func copyStandbys(targets []cutover.Target) (found bool) {
	for i, target := range targets {
		if target.Late {
			targets[i].Node, found = "", true
		}
	}
	return found
}

// Promoted is the members of a unit that are made of their standbys.
type Promoted struct {
	Members []*cutover.Member
	// Request names their old volumes, in the same order, and the node that has the standbys, unless several do.
	Request adminapi.StandbyRequest
}

// PromotedOf takes the ids from the PersistentVolumes, which the engine has checked to be the claims' own, and never
// from the journal, which a tenant can write.
func PromotedOf(ctx context.Context, u *cutover.Unit) (p Promoted, _ error) {
	for _, m := range u.Members {
		if !IsPromoted(m) {
			continue
		}
		old, err := kube.Get(ctx, u.API.Volumes(), m.From.Volume)
		if err != nil {
			return Promoted{}, err
		}
		p.Members, p.Request.Volumes = append(p.Members, m), append(p.Request.Volumes, handleOf(old))
		p.Request.Node = keeperOf(m)
	}
	if slices.ContainsFunc(p.Members, func(m *cutover.Member) bool { return keeperOf(m) != p.Request.Node }) {
		p.Request.Node = ""
	}
	return p, nil
}

func keeperOf(m *cutover.Member) string { return cmp.Or(m.SourceNode, m.To.Node) }

// sealRequests has one for each standby if they need not be of one instant.
func (p Promoted) sealRequests(mixed bool) (requests []adminapi.StandbyRequest) {
	if !mixed {
		return []adminapi.StandbyRequest{p.Request}
	}
	for i, m := range p.Members {
		requests = append(requests, adminapi.StandbyRequest{Volumes: p.Request.Volumes[i : i+1], Node: keeperOf(m)})
	}
	return requests
}

// Import makes the members' VolumeSnapshots, which Cleanup removes. Their ids name the standbys' node, so that no
// other standby of a volume can take the place of the one that is sealed.
func (p Promoted) Import(ctx context.Context, u *cutover.Unit) error {
	for i, m := range p.Members {
		id := csiid.OnKeeper(standbyID(p.Request.Volumes[i]), keeperOf(m))
		imported := snapshots.Import{Driver: wellknown.LocalDriver, Of: backup.Backup{ID: id}}
		imported.Namespace, imported.Name = u.Namespace, m.Source.Name
		imported.Annotations = map[string]string{restoringKey: m.Name()}
		if err := imported.Make(ctx, u.API, nil); err != nil {
			return err
		}
	}
	return nil
}

// AwaitImports waits until the provisioner would take the VolumeSnapshots. It retries a draft that comes sooner only
// after ever longer pauses.
func (p Promoted) AwaitImports(ctx context.Context, u *cutover.Unit) error {
	return cutover.Each(ctx, p.Members, func(ctx context.Context, m *cutover.Member) error {
		return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
			snapshot, err := snapshots.GetSnapshot(ctx, u.API, u.Namespace, m.Source.Name)
			if err != nil || snapshot.Ready() {
				return true, err
			}
			u.Say("Waiting for the VolumeSnapshot %s%s", snapshot.Name, u.API.Obstacle(ctx, &snapshot))
			return false, nil
		})
	})
}

// Sealing is how a recovery seals standbys.
type Sealing struct {
	// IfCutOff and MaxLag are as in adminapi.StandbyRequest.
	IfCutOff bool
	MaxLag   time.Duration
	// Mixed accepts standbys of different instants.
	Mixed bool
	// Judge, if set, may refuse a standby once it is sealed.
	Judge func(*cutover.Unit, adminapi.Standby) error
	// Sealed is told what the promotion gives up, before any pod is stopped.
	Sealed func(ctx context.Context, u *cutover.Unit, loss string)
}

// ErrNotSealed means that the standbys were refused before any claim was held.
var ErrNotSealed = errors.New("the standbys cannot be sealed")

// Promote lets an engine recover claims from their standbys. It seals those once the journal is saved and before any
// pod is stopped, so that whoever gives the recovery up can unseal them.
func (s Standbys) Promote(engine *cutover.Engine, how Sealing) {
	engine.Prepare = func(ctx context.Context, u *cutover.Unit) error {
		p, err := PromotedOf(ctx, u)
		if err != nil || len(p.Members) == 0 {
			return err
		} else if err := p.Import(ctx, u); err != nil {
			return err
		}
		held := slices.ContainsFunc(u.Members, func(m *cutover.Member) bool { return m.Locked })
		for _, request := range p.sealRequests(how.Mixed) {
			if held { // the conditions were met, but the controller ends the seal if the pod runs on for long
				_, err = s.Call(ctx, adminapi.SealStandbys, request)
			} else if err = s.seal(ctx, u, request, how); err != nil {
				err = fmt.Errorf("%w: %w", ErrNotSealed, err)
			}
			if err != nil {
				return err
			}
		}
		return p.AwaitImports(ctx, u)
	}
	engine.LastPass = func(context.Context, *cutover.Unit) error { return nil } // a lost node sends none
	engine.Cleanup = func(ctx context.Context, u *cutover.Unit) error {
		// A standby that has been made a volume cannot be unsealed, and would keep the old volume from getting another.
		if !u.Copied && !s.Finish(ctx, u, adminapi.UnsealStandbys) && u.Lost == "" {
			s.Finish(ctx, u, adminapi.ReleaseStandbys)
		}
		return Cleanup(s.API)(ctx, u)
	}
}

func (s Standbys) seal(ctx context.Context, u *cutover.Unit, request adminapi.StandbyRequest, how Sealing) error {
	request.IfCutOff, request.MaxLag = how.IfCutOff, how.MaxLag
	sealed, err := s.Call(ctx, adminapi.SealStandbys, request)
	if err != nil {
		return err
	}
	for _, standby := range sealed.Copies {
		if how.Judge != nil {
			err = cmp.Or(err, how.Judge(u, standby))
		}
	}
	if err != nil {
		return err
	}
	standby, _ := sealed.Of(request.Volumes[0])
	how.Sealed(ctx, u, fmt.Sprintf("The standbys on %s were sealed with a lag of %.1f s. Promotion gives up the "+
		"writes that were acknowledged after %s, and whatever %s accepts until it returns, if it is only cut off. "+
		"Those stay on the old volumes, which are kept",
		standby.Node, standby.Lag.Seconds(), Stamp(standby.Instant), u.Node))
	return nil
}

// Finish makes a unit's last call on its standbys. A failure is only reported: it loses no data, and the usual cause
// is a node that is away, which must not keep the unit from ending.
func (s Standbys) Finish(ctx context.Context, u *cutover.Unit, method adminapi.Method) (succeeded bool) {
	p, err := PromotedOf(ctx, u)
	if len(p.Members) > 0 {
		_, err = s.Call(ctx, method, p.Request)
	}
	if err != nil {
		u.Say("The standbys are left as they are, so see kubectl hawser status: %v", err)
	}
	return err == nil
}
