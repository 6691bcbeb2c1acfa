package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const (
	// catchUpEvery is the least time between the passes that keep the last one short. Each pauses the pod's writes.
	catchUpEvery = 10 * time.Second
	// passTries allows for a pass that meets the unstaging of its volume.
	passTries = 5
)

// handover moves images and LVM volumes through standbys, so that a pod waits only for the blocks that it changed last.
// A volume that has no standby on the chosen node gets one for the drain.
type handover struct {
	recovery.Standbys
	// existing is nil if the release cannot promote a standby.
	existing *adminapi.Standbys
	caughtUp time.Time
}

// open finds out whether standbys can be used. The drain does without them if they cannot.
func (h *handover) open(ctx context.Context) error {
	installed, err := release.Find(ctx, h.API)
	if err != nil {
		return err
	}
	h.Namespace = installed.Namespace
	snapshots := func(c corev1.Container) bool { return c.Name == "local-snapshotter" }
	if !slices.ContainsFunc(installed.Pods, func(pod corev1.Pod) bool {
		return slices.ContainsFunc(pod.Spec.Containers, snapshots)
	}) {
		return errors.New("that needs the chart's snapshots.enabled")
	}
	existing, err := h.Call(ctx, adminapi.ListStandbys, adminapi.StandbyRequest{})
	if err == nil {
		h.existing = &existing
	}
	return err
}

// plan gives a source to each target that can have a standby, and plans the request. It prefers the node that has all
// of those standbys already.
func (h *handover) plan(ctx context.Context, engine *cutover.Engine, r cutover.Request) (*cutover.Unit, error) {
	var nodes []string
	for i, target := range r.Targets {
		volume, err := h.suitable(ctx, r.Namespace, target)
		if err != nil {
			return nil, err
		} else if volume != nil {
			standby, _ := h.existing.Of(volume.Spec.CSI.VolumeHandle)
			r.Targets[i].Source, nodes = recovery.StandbySource(target.Claim, volume.Name), append(nodes, standby.Node)
		}
	}
	nodes = slices.Compact(nodes)
	if len(nodes) == 1 && nodes[0] != "" && cmp.Or(r.Targets[0].Node, nodes[0]) == nodes[0] {
		there := r
		there.Targets = slices.Clone(r.Targets)
		for i := range there.Targets { // the standbys have their room already
			there.Targets[i].Node, there.Targets[i].Late = nodes[0], there.Targets[i].Source != nil
		}
		if u, err := engine.Plan(ctx, there); err == nil {
			return u, nil
		}
	}
	u, err := engine.Plan(ctx, r)
	if err != nil {
		return nil, err
	}
	for _, m := range u.Members { // only now, so that the plan has found room for the new standbys
		m.Late = m.Source != nil
	}
	return u, nil
}

// suitable returns a target's volume if that can have a standby which becomes the new volume, and otherwise nil.
func (h *handover) suitable(ctx context.Context, namespace string, t cutover.Target) (*corev1.PersistentVolume, error) {
	if h.existing == nil {
		return nil, nil
	}
	claim, err := kube.Get(ctx, h.API.Claims(namespace), t.Claim)
	if err != nil {
		return nil, err
	}
	volume, err := kube.Get(ctx, h.API.Volumes(), claim.Spec.VolumeName)
	if err != nil || volume.Annotations[wellknown.ProvisionedBy] != wellknown.LocalDriver ||
		cmp.Or(t.Class, volume.Spec.StorageClassName) != volume.Spec.StorageClassName {
		return nil, err
	}
	class, err := kube.Find(ctx, h.API.Classes(), cmp.Or(volume.Spec.StorageClassName, "-"))
	if class == nil || recovery.Parameter(class, "layout") == "directory" {
		return nil, err
	}
	return volume, nil
}

func isHeld(m *cutover.Member) bool { return m.Locked }

// prepare has the standbys admitted. If the node will not keep them, the volumes are copied instead.
func (h *handover) prepare(ctx context.Context, u *cutover.Unit) error {
	p, err := recovery.PromotedOf(ctx, u)
	if err != nil || len(p.Members) == 0 || slices.ContainsFunc(u.Members, isHeld) {
		return err
	} else if made, err := hasDraft(ctx, u, p); made || err != nil {
		return err
	}
	refusal := h.keep(ctx, p)
	if refusal == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	u.Say("The volumes are copied by pods, since %s keeps no standby of them: %v", p.Request.Node, refusal)
	if err := h.cleanup(ctx, u); err != nil {
		return err
	}
	for _, m := range p.Members {
		m.Source, m.Late = nil, false
	}
	if err := u.Copier.Check(ctx, u); err != nil {
		return err
	}
	return u.Save(ctx)
}

// keep has the node keep standbys that follow the volumes. One that an earlier run sealed no longer does.
func (h *handover) keep(ctx context.Context, p recovery.Promoted) error {
	found, err := h.Call(ctx, adminapi.ListStandbys, p.Request)
	if slices.ContainsFunc(found.Copies, func(s adminapi.Standby) bool { return s.Sealed }) {
		_, err = h.Call(ctx, adminapi.ReleaseStandbys, p.Request)
	}
	if err == nil {
		_, err = h.Call(ctx, adminapi.KeepStandbys, p.Request)
	}
	return err
}

// fill waits until the standbys are whole, and imports them.
func (h *handover) fill(ctx context.Context, u *cutover.Unit, p recovery.Promoted) error {
	err := kube.Until(ctx, rebind.IdleInterval, func() (bool, error) {
		found, err := h.Call(ctx, adminapi.ListStandbys, p.Request)
		for i, volume := range p.Request.Volumes {
			var standby adminapi.Standby
			for _, s := range found.Copies {
				if s.Volume == volume && s.Node == p.Request.Node {
					standby = s
				}
			}
			if !standby.Whole {
				u.Say("%s", strings.TrimSuffix(fmt.Sprintf("Filling the standby of %s on %s: %s",
					p.Members[i].Name(), p.Request.Node, standby.Problem), ": "))
				return false, err
			}
		}
		return true, err
	})
	if err != nil {
		return err
	} else if err := p.Import(ctx, u); err != nil {
		return err
	}
	return p.AwaitImports(ctx, u)
}

// catchUp brings the standbys up to date while the pods still run.
func (h *handover) catchUp(ctx context.Context, u *cutover.Unit) error {
	p, err := recovery.PromotedOf(ctx, u)
	if err != nil || len(p.Members) == 0 {
		return err
	}
	// The engine keeps a draft while the old volume is out of reach, and a pod may have written since.
	if made, err := hasDraft(ctx, u, p); made || err != nil {
		return cmp.Or(err, errors.New("a new volume is left from an earlier run, and may lack a write; "+
			"give the drain up with --abort, and begin again"))
	} else if time.Since(h.caughtUp) < catchUpEvery {
		return nil
	}
	if err := h.keep(ctx, p); err != nil {
		return err
	} else if err := h.fill(ctx, u, p); err != nil {
		return err
	}
	err = h.pass(ctx, p)
	h.caughtUp = time.Now()
	return err
}

func hasDraft(ctx context.Context, u *cutover.Unit, p recovery.Promoted) (bool, error) {
	for _, m := range p.Members {
		draft, err := kube.Find(ctx, u.API.Claims(u.Namespace), u.DraftName(m))
		if draft != nil || m.To.Volume != "" || err != nil {
			return err == nil, err
		}
	}
	return false, nil
}

// lastPass seals the standbys with every write. A draft shows that an earlier run has done so since the pods stopped.
// A seal alone does not, since it may be from before.
func (h *handover) lastPass(ctx context.Context, u *cutover.Unit) error {
	p, err := recovery.PromotedOf(ctx, u)
	if err != nil || len(p.Members) == 0 {
		return err
	} else if made, err := hasDraft(ctx, u, p); made || err != nil {
		return err
	}
	u.Say("Sending the last changes to %s", p.Request.Node)
	if _, err := h.Call(ctx, adminapi.UnsealStandbys, p.Request); err != nil {
		return err
	} else if err := h.pass(ctx, p); err != nil {
		return err
	}
	_, err = h.Call(ctx, adminapi.SealStandbys, p.Request)
	return err
}

// pass returns once the standbys have all that was written before the call, however long that takes.
func (h *handover) pass(ctx context.Context, p recovery.Promoted) error {
	failures := 0
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		_, err := h.Call(ctx, adminapi.UpdateStandbys, p.Request)
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			if failures++; failures == passTries {
				return false, err
			}
		}
		return err == nil, nil
	})
}

func (h *handover) cleanup(ctx context.Context, u *cutover.Unit) error {
	h.caughtUp = time.Time{}
	h.Finish(ctx, u, adminapi.ReleaseStandbys)
	return recovery.Cleanup(h.API)(ctx, u)
}
