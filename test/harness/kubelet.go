package harness

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// This file holds the rules of kubelet that the CSI spec does not state.

// final reports whether kubelet takes a failed stage or publish to have left nothing.
func final(err error) bool {
	open := []codes.Code{codes.OK, codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted}
	_, fromDriver := status.FromError(err)
	return fromDriver && !slices.Contains(open, status.Code(err))
}

// setUp makes a stage or a publish. After a final failure of one that never succeeded, kubelet calls no teardown.
// Nor does the harness, so whatever the driver has left shows as a leak.
func (d *Driver) setUp(key string, undo func(context.Context) error, call func() error) error {
	d.owe(key, undo)
	err := call()
	d.mu.Lock()
	defer d.mu.Unlock()
	switch i := slices.IndexFunc(d.undo, func(s step) bool { return s.key == key }); {
	case i < 0:
	case err == nil:
		d.undo[i].succeeded = true
	case final(err) && !d.undo[i].succeeded:
		d.undo = slices.Delete(d.undo, i, i+1)
	}
	return err
}

// Unstage calls NodeUnstageVolume as kubelet does: only if no other mount refers to what is at the staging path,
// which it then removes.
func (v *Volume) Unstage(ctx context.Context, node *Server) error {
	path := v.StagingPath(node)
	if refs, err := node.Machine.MountRefs(path); err != nil || len(refs) > 0 {
		return errors.Join(err, fmt.Errorf("kubelet would not unstage %s, which is still mounted by other references %q", path, refs))
	}
	if err := v.CallUnstage(ctx, node); err != nil {
		return err
	}
	if err := node.Machine.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("kubelet could not remove the staging path: %w", err)
	}
	return nil
}

// Start is what kubelet does for a pod whose claim has grown: it publishes the volume and then grows it,
// and repeats both until the growth works or is a FailedPrecondition.
func (p *Target) Start(ctx context.Context, size int64) (err error) {
	for range 3 {
		if err = p.Publish(ctx); err != nil {
			return err
		}
		if err = p.Expand(Once(ctx), size); err == nil || status.Code(err) == codes.FailedPrecondition {
			return nil
		}
	}
	return fmt.Errorf("kubelet would never start the pod: %w", err)
}
