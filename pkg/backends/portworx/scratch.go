package portworx

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/reserve"
)

const (
	scratchPrefix = "hawser-tmp-"
	// importedFrom starts the sourceLabel of a volume whose source is not in the store. No handle holds a colon.
	importedFrom = "import:"
)

var _ backends.ScratchKeeper = (*store)(nil)

func isScratch(name string) bool { return strings.HasPrefix(name, scratchPrefix) }

func (s *store) ScratchPrefix() string { return scratchPrefix + s.env.ScratchOwner() }

func (s *store) Scratches(ctx context.Context, secrets backends.Secrets) (handles []string, _ error) {
	// The whole name must fit, since Portworx names a scheduled snapshot after its volume.
	owned, err := s.owned(ctx, secrets, regexp.MustCompile(`^`+s.ScratchPrefix()+`[a-z2-7]+$`))
	for _, v := range owned {
		handles = append(handles, v.Locator.Name)
	}
	return handles, err
}

// Promote gives the scratch volume its final size and sharing, so that its clone needs no second step.
// Portworx cannot rename a volume.
func (s *store) Promote(ctx context.Context, scratch string, req backends.CreateRequest) error {
	a, c := api{s.cluster, req.Secrets}, readClass(req.Params)
	wanted, err := c.specFor(req.Size, req.Access)
	if err != nil {
		return err
	}
	v, err := a.findVolume(ctx, scratch)
	if err != nil {
		return err
	}
	if needed := v.changeTo(wanted); needed != (change{}) {
		if err := a.update(ctx, v, needed, nil); err != nil {
			return err
		}
		if v, err = a.find(ctx, v.ID); err != nil {
			return err
		} else if v.changeTo(wanted) != (change{}) {
			return fault.Unavailable.Errorf("Portworx agreed to grow or share %s, and has not done so", scratch)
		}
	}
	own := s.labels(c, req.Claim, importedFrom+req.Origin.Import, false)
	_, err = a.ensure(ctx, req.Handle, func() error { return a.clone(ctx, v, req.Handle, own) })
	return err
}

// discard removes a scratch volume or a snapshot. Either may have the flag sticky from its source or class,
// and a scratch volume may be attached to a node whose driver has died.
func (a api) discard(ctx context.Context, v volume) (err error) {
	if isScratch(v.Locator.Name) && v.attached() {
		detach := nodeRequest{ID: v.ID, Options: nodeOptions{Force: true, Redirect: true}}
		if err := a.onNode(ctx, "detach", detach, nil); err != nil {
			return err
		}
		if v, err = a.find(ctx, v.ID); err != nil {
			return err
		}
	}
	if v.Spec.Sticky {
		if err := a.update(ctx, v, change{Sticky: new(false)}, nil); err != nil {
			return err
		}
		v.Spec.Sticky = false
	}
	return a.remove(ctx, v)
}

// CheckRoom looks at every pool in service, since any may hold a replica of a snapshot.
func (s *store) CheckRoom(ctx context.Context, secrets backends.Secrets) (soonest time.Duration, _ error) {
	nodes, err := api{s.cluster, secrets}.nodes(ctx)
	soonest = time.Minute
	for _, n := range slices.DeleteFunc(nodes, func(n node) bool { return n.Status != statusOK }) {
		for _, pool := range n.Pools {
			name := "on " + cmp.Or(n.Name, n.Hostname)
			pause, short := reserve.CheckPool(name, pool.TotalSize-pool.Used, pool.TotalSize)
			soonest, err = min(soonest, pause), cmp.Or(err, short)
		}
	}
	return soonest, err
}
