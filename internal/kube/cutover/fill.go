package cutover

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
)

// fill makes the new volumes whole, and leaves the claims held.
func (u *Unit) fill(ctx context.Context) error {
	// The old volumes are retained before anyone is asked to stop a pod, which may take its claims with it.
	err := steps(ctx, u.forAll(u.retainOld), u.hook(u.Prepare), u.undoIfStale, u.makeDrafts(false),
		u.copier(Copier.Warm), u.forAll(u.NoteVolume))
	if err != nil {
		return err
	}
	err = steps(ctx, u.fence, u.lastPass, u.makeDrafts(true), u.copier(Copier.Final), u.forAll(u.NoteVolume))
	if errors.Is(err, ErrPassFailed) { // so that the application can start again
		return errors.Join(err, u.unlock(ctx))
	} else if err != nil {
		return err
	}
	if i := slices.Index(u.newVolumes(), ""); i >= 0 {
		return errors.New("the claim " + u.DraftName(u.Members[i]) + " has no volume; run the command again")
	}
	u.Copied = true
	return u.Save(ctx)
}

func (u *Unit) retainOld(ctx context.Context, m *Member) error {
	if old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume); rebind.Doomed(old) {
		return cmp.Or(err, rebind.ErrDeleted)
	}
	return u.Binding(m).Retain(ctx, m.From.Volume)
}

// NoteVolume saves the name of a member's new volume, and retains that, unless it has not been made yet.
func (u *Unit) NoteVolume(ctx context.Context, m *Member) error {
	if err := u.noteDraft(ctx, m); err != nil || m.To.Volume == "" {
		return err
	}
	return steps(ctx, u.Save, func(ctx context.Context) error { return u.Binding(m).Retain(ctx, m.To.Volume) })
}

func (u *Unit) lastPass(ctx context.Context) error {
	err := u.LastPass.call(ctx, u)
	if err != nil && u.Lost == "" && ctx.Err() == nil {
		return errors.Join(ErrPassFailed, err)
	} else if err != nil {
		return err
	}
	return u.Save(ctx)
}

// undoIfStale gives the claims their old volumes back, if what an earlier run left cannot be built on.
func (u *Unit) undoIfStale(ctx context.Context) error {
	resumable := !u.Undoing
	if resumable && len(u.Copies()) > 0 && u.Copier != nil {
		var err error
		if resumable, err = u.Copier.Resumable(ctx, u); err != nil {
			return err
		}
	}
	if resumable {
		return nil
	}
	return u.unlock(ctx)
}

// beginUndo records that a pod may get the old volumes from here on.
func (u *Unit) beginUndo(ctx context.Context) error {
	u.Undoing, u.Swapping = true, false
	for _, m := range u.Members {
		m.Fenced = false
	}
	return u.Save(ctx)
}

// unlock ends a final pass, and binds each claim that is held to its old volume again.
func (u *Unit) unlock(ctx context.Context) error {
	held := only(u.Members, isLocked)
	giveBack := func(ctx context.Context) error {
		return Each(ctx, held, func(ctx context.Context, m *Member) error {
			return u.withWayBack(m, u.Binding(m).BindSaved(ctx))
		})
	}
	if err := steps(ctx, u.beginUndo, u.copier(Copier.Disarm), giveBack, u.forAll(u.discardLate)); err != nil {
		return err
	}
	u.wake(ctx, held)
	u.Undoing = false
	return u.Save(ctx)
}

// discardLate removes a late draft, which lacks whatever a pod writes next. While no pod can reach the old volume,
// the draft stays current, and may be the last copy.
func (u *Unit) discardLate(ctx context.Context, m *Member) error {
	if !m.Late {
		return nil
	} else if usable, err := u.oldIsUsable(ctx, m); !usable {
		return err
	}
	if _, err := u.disposeOfDraft(ctx, m, false); err != nil {
		return err
	}
	m.To.Volume = ""
	return u.Save(ctx)
}

// canReopen reports whether finished copies can be made again or given up. No pod may have had a new volume.
func (u *Unit) canReopen(ctx context.Context) (bool, error) {
	for _, m := range u.Members {
		if claim, err := kube.Find(ctx, u.claims(), m.Name()); !m.IsSaved(claim) || m.Back {
			return false, err
		}
	}
	return true, nil
}

// reviewCopy marks finished copies as unfinished if one may lack a write, or if its volume has gone.
func (u *Unit) reviewCopy(ctx context.Context) error {
	if !u.Copied {
		return nil
	} else if possible, err := u.canReopen(ctx); !possible {
		return err
	}
	users, err := u.Users(ctx)
	current := !slices.ContainsFunc(u.Members, isOpen) && !slices.ContainsFunc(users, hasRun)
	for _, m := range u.Members {
		volume, volumeErr := kube.Find(ctx, u.API.Volumes(), m.To.Volume)
		current, err = current && !rebind.Doomed(volume), cmp.Or(err, volumeErr)
	}
	if err != nil || current {
		return err
	}
	u.Say("The new volume may lack a write, so the data will be compared again")
	return u.reopen(ctx)
}

// reopen gives the new volumes back to the drafts, so that no claim of an old name can be bound to one.
func (u *Unit) reopen(ctx context.Context) error {
	giveToDraft := func(ctx context.Context, m *Member) error {
		if volume, err := kube.Find(ctx, u.API.Volumes(), m.To.Volume); rebind.Doomed(volume) {
			return err
		}
		return u.ensureDraft(ctx, m)
	}
	if err := steps(ctx, u.beginUndo, u.forAll(giveToDraft)); err != nil {
		return err
	}
	u.Copied = false
	return u.Save(ctx)
}
