package standby

import (
	"context"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

func errSealed(r record) error {
	if r.PromotedTo != "" {
		return fault.Precondition.Errorf("the standby of %s was promoted to %s", r.Volume, r.PromotedTo)
	}
	return fault.Precondition.Errorf("the standby of %s is sealed for a promotion; finish or abort that", r.Volume)
}

func errNotWhole(volume string) error {
	return fault.Precondition.Errorf("the node has no whole standby of %s", volume)
}

func (m *Manager) seal(ctx context.Context, req Seal) error {
	if len(req.Volumes) == 0 {
		return fault.Invalid.Errorf("the call names no volume")
	}
	if req.IfUnreachable { // of standbys that are sealed already too, since that may have been long ago
		if err := m.checkSilent(ctx, req.Volumes); err != nil {
			return err
		}
	}
	return m.hold(ctx, "SealStandbys", req.Volumes, func(ctx context.Context, members []record) error {
		for _, volume := range req.Volumes {
			if err := m.checkSealable(ctx, volume, m.get(req.Volumes[0]), req.MaxLag); err != nil {
				return err
			}
		}
		return m.setSealed(members, true)
	})
}

func (m *Manager) checkSilent(ctx context.Context, volumes []string) error {
	asked := map[string]bool{}
	for _, volume := range volumes {
		r := m.get(volume)
		if !r.whole() {
			return errNotWhole(volume)
		} else if asked[r.Source] {
			continue
		}
		asked[r.Source] = true
		if err := m.Peers.CheckSilent(ctx, r.Source); err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) checkSealable(ctx context.Context, volume string, first record, maxLag time.Duration) error {
	r := m.get(volume)
	switch c := r.describe(now()); {
	case !c.Whole:
		return errNotWhole(volume)
	case c.Instant != first.Holds.Instant:
		return fault.Precondition.Errorf("the standbys of %s and %s hold different instants", first.Volume, volume)
	case r.Sealed:
		return nil
	case maxLag > 0 && c.LagInDoubt:
		return fault.Precondition.Errorf("the lag of %s is in doubt, since the standby's node has booted", volume)
	case maxLag > 0 && c.Lag > maxLag:
		return fault.Precondition.Errorf("the standby of %s is %v behind, which is more than %v",
			volume, c.Lag.Round(time.Millisecond), maxLag)
	}
	file, err := m.openWhole(ctx, volume)
	if err != nil {
		return err
	}
	return file.Release()
}

// openWhole opens a standby that is held.
func (m *Manager) openWhole(ctx context.Context, volume string) (sizedFile, error) {
	file, err := m.openData(ctx, storeOf(volume), volume)
	if fault.Of(err) == fault.NotFound {
		_ = m.markTorn(volume) // or the next use finds the loss again
		return file, fault.Precondition.Errorf("%w", err)
	}
	return file, err
}

// setSealed may be cut short. A set has no passes while any of its members is sealed.
func (m *Manager) setSealed(members []record, sealed bool) error {
	for _, member := range members {
		r := m.get(member.Volume)
		r.sealedAt = time.Now()
		if m.remember(r); r.Sealed == sealed || r.Set == "" {
			continue
		}
		if err := m.update(r.Volume, func(r *record) { r.Sealed = sealed }); err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) unseal(ctx context.Context, req unsealing) error {
	return m.hold(ctx, "UnsealStandbys", req.Volumes, func(_ context.Context, members []record) error {
		needed := func(r record) bool { return r.PromotedTo != "" || r.Sealed && time.Since(r.sealedAt) < req.After }
		if i := slices.IndexFunc(members, needed); i >= 0 {
			return errSealed(members[i])
		}
		return m.setSealed(members, false)
	})
}
