package node

import (
	"cmp"
	"context"
	"errors"
)

// runOnStoreMount is run for a filesystem that its store has mounted. It pauses the pods and not the filesystem,
// which the store may freeze and thaw for its own snapshot. Nothing checks that snapshot afterwards,
// as the copy of a share is checked, so no writer may be missed.
func (p *pause) runOnStoreMount(ctx context.Context, n *Node, volume staged) error {
	ids := []string{volume.ID}
	if volume.Options.MultiNode { // one of its nodes may be cut off from the controller
		return MultiNode
	} else if len(n.podsOf(ids)) > 0 {
		err := p.runOnShares(ctx, n, []staged{volume})
		if errors.Is(err, NotStaged) { // the last pod left after the flush
			return Busy
		}
		return err
	}
	flushErr, err := n.flushes.Queue(ctx, volume.ID, writers{node: n, filesystems: []string{volume.mountPoint()}}.flush)
	if err := cmp.Or(err, flushErr); err != nil {
		return err
	}
	close(p.flushed)
	close(p.frozen)
	if <-ctx.Done(); len(n.podsOf(ids)) > 0 || p.ctx.Err() == nil { // or the runner has ended the pause
		return Busy
	}
	return NotStaged
}
