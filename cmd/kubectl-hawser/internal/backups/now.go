package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// nowLayout has seconds, so that a restore does not take these backups for a schedule's.
const nowLayout = "-now-20060102-150405"

// NowRequest says what to back up.
type NowRequest struct {
	// What is CLAIM or KIND/NAME.
	What string
	// Target may be empty if the chart has only one.
	Target string
	// Alone leaves out the other claims of the named claim's pod.
	Alone    bool
	Progress io.Writer
}

// member is one claim's backup.
type member struct {
	snapshots.Source
	snapshot *snapshotv1.VolumeSnapshot
	volume   *corev1.PersistentVolume
	// id is set once the backup is ready.
	id string
	// idleSince is when the backup was last seen to be in good order.
	idleSince time.Time
}

// taker makes the backups of one request.
type taker struct {
	Client
	NowRequest
	classes []snapshots.Class
	claims  map[string]*corev1.PersistentVolumeClaim
	// lastSets has, for each claim that has been in a set, the claims of its newest one.
	lastSets map[string][]string
	log      progressLog
}

// Now backs up claims, those of one pod as a set, and waits until the target shows the backups to be whole.
func (c Client) Now(ctx context.Context, request NowRequest) error {
	t := &taker{Client: c, NowRequest: request, log: progressLog{out: request.Progress}}
	sets, err := t.plan(ctx)
	if err != nil {
		return err
	}
	// The sets take turns, since a server admits only so many members, and runs only two uploads at once anyway.
	var failures []error
	var ready []*member
	for _, set := range sets {
		if ctx.Err() == nil {
			failures = append(failures, t.take(ctx, set))
		}
		ready = append(ready, slices.DeleteFunc(set, func(m *member) bool { return m.id == "" })...)
	}
	if err := errors.Join(failures...); len(ready) == 0 || ctx.Err() != nil {
		return cmp.Or(err, ctx.Err())
	}
	return errors.Join(append(failures, t.report(ctx, ready))...)
}

// plan refuses whatever it can before any backup starts.
func (t *taker) plan(ctx context.Context) (sets [][]*member, _ error) {
	found, err := workload.Resolve(ctx, t.API, t.Namespace, t.What)
	if err != nil {
		return nil, err
	} else if t.Alone && found.Claim == "" {
		return nil, errors.New("--alone needs a claim, and not a workload")
	} else if err := cmp.Or(t.chooseTarget(ctx), t.readNamespace(ctx)); err != nil {
		return nil, err
	}
	groups := [][]string{{found.Claim}}
	if !t.Alone {
		if groups, err = t.group(ctx, found); err != nil {
			return nil, err
		}
	}
	for _, group := range groups {
		var set []*member
		for _, claim := range group {
			switch m, err := t.memberFor(ctx, claim); {
			case err == nil:
				set = append(set, m)
			case claim != found.Claim && (errors.Is(err, snapshots.ErrNoClass) || errors.Is(err, errNoVolume)):
				t.log.say(claim, "%s is left out: %v", claim, err)
			default:
				return nil, fmt.Errorf("the claim %s/%s cannot be backed up: %w", t.Namespace, claim, err)
			}
		}
		if len(set) > backup.MaxMembers {
			return nil, fmt.Errorf("%s is one of %d claims that pods use together, and one instant can have only %d; "+
				"back up each with --alone", set[0].Claim, len(set), backup.MaxMembers)
		} else if len(set) > 0 {
			sets = append(sets, set)
		}
	}
	if len(sets) == 0 {
		return nil, fmt.Errorf("no claim of %s can be backed up", t.What)
	}
	return sets, nil
}

func (t *taker) chooseTarget(ctx context.Context) (err error) {
	if _, err := t.server("", t.Target); err != nil {
		return err
	} else if t.classes, err = snapshots.ListClasses(ctx, t.API); err != nil || t.Target != "" {
		return err
	}
	var targets []string
	for _, class := range t.classes {
		target := snapshots.ClassTarget(class)
		if target != "" && class.Name == snapshots.ChartClass(class.Driver, target) {
			targets = append(targets, target)
		}
	}
	if targets = slices.Compact(slices.Sorted(slices.Values(targets))); len(targets) != 1 {
		return fmt.Errorf("give --target with one of the chart's backups: %s", strings.Join(targets, ", "))
	}
	t.Target = targets[0]
	return nil
}

func (t *taker) readNamespace(ctx context.Context) error {
	claims, claimsErr := kube.All[corev1.PersistentVolumeClaim](ctx, t.API.Claims(t.Namespace))
	made, err := kube.All[snapshotv1.VolumeSnapshot](ctx, t.API.Snapshots.VolumeSnapshots(t.Namespace))
	t.claims, t.lastSets = map[string]*corev1.PersistentVolumeClaim{}, map[string][]string{}
	for i, claim := range claims {
		t.claims[claim.Name] = &claims[i]
	}
	slices.SortFunc(made, func(a, b snapshotv1.VolumeSnapshot) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	members := map[string][]string{}
	for _, s := range made {
		if set, isMember := backup.ParseMembership(s.Name); isMember {
			members[set.Name] = append(members[set.Name], snapshots.Snapshot{VolumeSnapshot: s}.SourceClaim())
			for _, claim := range members[set.Name] {
				t.lastSets[claim] = members[set.Name]
			}
		}
	}
	return cmp.Or(claimsErr, err)
}

// group forms the sets as a schedule does, so a claim that no pod uses stays with the idle claims of its last set.
func (t *taker) group(ctx context.Context, found workload.Resolved) (groups [][]string, _ error) {
	g := snapshots.Grouping{}
	for _, claim := range t.claims {
		g.Add(claim)
	}
	inUse, err := g.LinkByPods(ctx, t.API, t.Namespace)
	for _, group := range found.Groups {
		g.Link(group.Claims...)
	}
	for _, claim := range found.Claims() {
		if !inUse[claim] {
			g.Link(slices.DeleteFunc(slices.Clone(t.lastSets[claim]), func(other string) bool { return inUse[other] })...)
		}
	}
	for _, claim := range found.Claims() {
		if g[claim] == nil {
			groups = append(groups, []string{claim})
		} else if !slices.ContainsFunc(groups, func(group []string) bool { return slices.Contains(group, claim) }) {
			groups = append(groups, g[claim])
		}
	}
	return groups, err
}

var errNoVolume = errors.New("there is no such claim, or it has no volume yet")

func (t *taker) memberFor(ctx context.Context, name string) (_ *member, err error) {
	claim, m := t.claims[name], &member{}
	if claim == nil || claim.Spec.VolumeName == "" || claim.Status.Phase == corev1.ClaimPending {
		return nil, errNoVolume
	} else if claim.DeletionTimestamp != nil && !snapshots.DeletedInUse(claim) {
		return nil, errors.New("it is being deleted, or given another volume; try again once it is Bound")
	} else if m.volume, err = kube.Get(ctx, t.API.Volumes(), claim.Spec.VolumeName); err != nil {
		return nil, err
	} else if m.Source, err = snapshots.SourceOf(name, m.volume, t.classes, t.Target); err != nil {
		return nil, fmt.Errorf("%w; kubectl hawser move takes it to one of Hawser's classes", err)
	}
	servers := t.serversOf(m)
	if len(servers) > 0 && !slices.ContainsFunc(servers, driverpod.Server.Running) {
		return nil, fmt.Errorf("the pod %s is not running; kubectl hawser status says why", servers[0])
	}
	return m, nil
}

// serversOf returns the servers that may run a member's backup.
func (t *taker) serversOf(m *member) []driverpod.Server {
	if kube.TopologyOf(m.volume) == "" {
		return driverpod.Servers(t.Installed.Pods, driverpod.Controller, m.Class.Driver)
	}
	servers := driverpod.Servers(t.Installed.Pods, driverpod.Node, m.Class.Driver)
	elsewhere := func(s driverpod.Server) bool { return s.Node() != m.Node }
	if there := slices.DeleteFunc(slices.Clone(servers), elsewhere); len(there) > 0 {
		return there
	}
	return servers // a volume has only a part of a long node name
}

// take starts a set's members back to back, since the driver waits only so long for the last.
func (t *taker) take(ctx context.Context, set []*member) error {
	now, err := t.API.Now(ctx)
	if err != nil {
		return err
	}
	var sources []snapshots.Source
	for _, m := range set {
		sources = append(sources, m.Source)
	}
	membership := snapshots.NewSet(fmt.Sprint(nowLayout, set[0].Claim, time.Now().UnixNano()), len(set), sources)
	for i, m := range set {
		hasLeftSet := !t.Alone && t.lastSets[m.Claim] != nil
		wanted := m.NewSnapshot(now.UTC().Format(nowLayout), membership, hasLeftSet)
		// An interrupt here would leave a part of a set.
		if m.snapshot, err = m.Create(context.WithoutCancel(ctx), t.API, wanted, t.claims[m.Claim]); err != nil {
			for _, started := range set[:i] {
				err = errors.Join(err, t.giveUp(ctx, started))
			}
			return fmt.Errorf("the backup of %s could not be started: %w", m.Claim, err)
		}
		m.idleSince = time.Now()
		t.log.say(m.Claim, "Backing up %s to %s, as the VolumeSnapshot %s", m.Claim, t.Target, wanted.Name)
	}
	return t.await(ctx, set)
}

// report asks the target, since only its records show whether a set is one instant.
func (t *taker) report(ctx context.Context, ready []*member) error {
	var ids, names []string
	var doomed bool
	for _, m := range ready {
		ids, names = append(ids, m.id), append(names, m.snapshot.Name)
		doomed = doomed || m.Class.DeletionPolicy == snapshots.Delete
	}
	var listed List
	s, err := t.server("", t.Target)
	if err == nil {
		listed, err = t.read(ctx, s, ids...)
	}
	if err != nil {
		err = fmt.Errorf("the backups are ready, but could not be checked in their target: %w", err)
	} else {
		listed.markMixed()
		for i, b := range listed { // a volume may have recorded a move's draft, or no claim
			if at := slices.Index(ids, b.ID); at >= 0 {
				listed[i].Claim = ready[at].Claim
			}
		}
		err = errors.Join(listed.Print(t.Out), listed.checkWhole())
	}
	kept := "even if the namespace is deleted"
	if doomed {
		kept = "or the namespace is deleted, since the target's deletionPolicy is Delete"
	}
	fmt.Fprintf(t.Out, "\nNo schedule prunes these backups. They are kept until you delete them, %s:\n"+
		"  kubectl hawser backup delete -n %s %s\n", kept, t.Namespace, strings.Join(names, " "))
	return err
}

func (l List) checkWhole() error {
	for _, b := range l {
		if b.Damage != "" {
			return fmt.Errorf("the backup of %s is damaged: %s; make another", b.Claim, b.Damage)
		} else if isMixed(b) {
			return fmt.Errorf("the backup of %s is whole, but not of one instant with its pod's other claims: %s; "+
				"fix that, and make another", b.Claim, b.Set.Mixed)
		}
	}
	return nil
}
