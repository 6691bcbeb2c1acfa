package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

var errAhead = errors.New("it may be the last good copy")

// vouch asks the volumes' node whether they have all that these standbys have. A standby finds that out at its next
// pass, but one that is sealed or has been replaced has none.
func (t *task) vouch(ctx context.Context, copies []held) error {
	for _, c := range copies {
		if !c.Whole {
			continue
		}
		if err := t.source.client().Vouch(ctx, c.Copy); fault.Of(err) == fault.Precondition {
			return errors.Join(fmt.Errorf("the standby on %s stays, since %w: %w", c.on.Name, errAhead, err), t.reconnect(ctx, c))
		} else if err != nil {
			return err
		}
	}
	return nil
}

// strangers returns the group's standbys that may not read their volumes, as when the node's state is an older one.
// They are vouched for before any other is kept, whose passes would hide that a volume is behind them.
func (t *task) strangers(g group) (copies []held) {
	for _, want := range g {
		for _, c := range t.copies[want.Volume] {
			if !slices.Contains(t.source.Allowed[c.Volume], c.Reader) {
				copies = append(copies, c)
			}
		}
	}
	return copies
}

// reconnect lets a standby's set ask for passes, wherever the volumes belong. A refusal marks it as diverged.
func (t *task) reconnect(ctx context.Context, c held) error {
	if c.Sealed {
		return nil
	}
	var set group
	for _, member := range c.on.Copies {
		if member.Set == c.Set {
			set = append(set, Want{Volume: member.Volume, Size: member.Size})
		}
	}
	copies, err := t.keepSet(ctx, set, c.on, c.Every)
	if err != nil {
		return err
	}
	return t.allow(ctx, copies)
}
