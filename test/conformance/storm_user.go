package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/test/harness"
)

const (
	slotSize = 16 * harness.KiB
	slots    = 8
	// busySlot is written while a copy is being made, so copies may have anything in it.
	busySlot = slots - 1
)

// contents is the model of a volume: the label of each slot's last synced write, or "" if unknown.
type contents [slots]string

// A user has one volume at a time, and perhaps a snapshot of an earlier one.
type user struct {
	*storm
	random *rand.Rand

	volume         *harness.Volume
	writer, reader *harness.Target
	contents       contents
	// kept is the claim that restores the snapshot, and keptContents what that holds.
	kept         harness.Claim
	keptContents contents
	dropKept     action
}

type action func(context.Context) error

func (u *user) chance(percent int) bool { return u.random.IntN(100) < percent }

func (u *user) run(ctx context.Context) error {
	for !u.over.Load() {
		if err := u.life(ctx); err != nil {
			return fmt.Errorf("volume %s: %w", u.volume.ID, err)
		}
	}
	return nil
}

// steps runs actions until one fails.
func steps(ctx context.Context, actions ...action) error {
	for _, act := range actions {
		if err := act(ctx); err != nil {
			return err
		}
	}
	return nil
}

// call retries a call whatever its error, as Kubernetes does, and sometimes repeats it after it has succeeded.
func (u *user) call(ctx context.Context, name string, rpc action) error {
	ctx = harness.RetryIf(ctx, func(err error) bool {
		if !harness.Transient(err) && ctx.Err() == nil {
			u.noteRefusal(name, err)
		}
		return true
	})
	for again := true; again; again = u.chance(15) {
		if err := u.persist(ctx, rpc); err != nil {
			return fmt.Errorf("%s is stuck: %w", name, err)
		}
		u.calls.Add(1)
	}
	select {
	case u.progress <- struct{}{}:
	default:
	}
	return nil
}

func (u *user) nodeCall(power context.Context, name string, rpc action) error {
	return u.onNode(power, func() error { return u.call(power, name, rpc) })
}

func (u *user) life(ctx context.Context) error {
	claim, held := harness.Claim{Block: u.has(RawBlock) && u.chance(30)}, contents{}
	if u.kept.FromSnapshot != "" && u.chance(70) {
		claim, held = u.kept, u.keptContents
	}
	if err := u.create(ctx, claim, held); err != nil {
		return err
	}
	for again := true; again; again = !u.over.Load() && u.chance(50) {
		if err := steps(ctx, u.attach, u.use, u.detach, u.changeAtRest); err != nil {
			return err
		}
	}
	return u.call(ctx, "delete", u.volume.Delete)
}

func (u *user) create(ctx context.Context, claim harness.Claim, held contents) error {
	claim.Name = harness.NewName("pvc")
	u.volume, u.contents = u.driver.Static(claim.Name, nil, claim), held
	u.volumes.Add(1)
	return u.call(ctx, "create", func(ctx context.Context) error {
		v, err := u.driver.Create(ctx, claim)
		if err == nil {
			u.volume = v
			u.writer, u.reader = v.Target(u.driver.Node, harness.Pod{}),
				v.Target(u.driver.Node, harness.Pod{Name: "reader", ReadOnly: true})
		}
		return err
	})
}

func (u *user) attach(ctx context.Context) error {
	return u.call(ctx, "attach", func(ctx context.Context) error { return u.volume.Attach(ctx, u.driver.Node) })
}

func (u *user) detach(ctx context.Context) error {
	return u.call(ctx, "detach", func(ctx context.Context) error { return u.volume.Detach(ctx, u.driver.Node) })
}

// use runs a pod on the volume, again after each power cut. Sometimes the pod before it is deleted
// when it has hardly started, or during the power cut.
func (u *user) use(ctx context.Context) error {
	for cut := false; ; cut = true {
		power, err := u.boot(ctx)
		if err != nil {
			return err
		}
		actions := []action{u.mount, u.verify, u.work, u.verify, u.unmount}
		if cut && u.chance(50) {
			actions = append([]action{u.unmount}, actions...)
		} else if u.chance(20) {
			actions = append([]action{u.tryMountOnce, u.unmount}, actions...)
		}
		if err := steps(power, actions...); !errors.Is(err, errPowerCut) {
			return err
		}
	}
}

func (u *user) stage(ctx context.Context) error   { return u.volume.Stage(ctx, u.driver.Node) }
func (u *user) unstage(ctx context.Context) error { return u.volume.Unstage(ctx, u.driver.Node) }

func (u *user) tryMountOnce(power context.Context) error {
	return u.onNode(power, func() error {
		_ = steps(harness.Once(power), u.stage, u.writer.Publish, u.reader.Publish)
		return nil
	})
}

func (u *user) mount(power context.Context) error {
	if err := u.nodeCall(power, "stage", u.stage); err != nil {
		return err
	}
	return u.nodeCall(power, "publish", u.writer.Publish)
}

func (u *user) unmount(power context.Context) error {
	return u.nodeCall(power, "unpublish and unstage", func(ctx context.Context) error {
		return steps(ctx, u.reader.Unpublish, u.writer.Unpublish, u.unstage)
	})
}

func (u *user) work(power context.Context) error {
	choices := []action{u.writeAny, u.writeAny, u.read, u.growMounted, u.snapshotWhileWriting}
	actions := []action{u.writeAny}
	for range u.random.IntN(5) {
		actions = append(actions, choices[u.random.IntN(len(choices))])
	}
	return steps(power, actions...)
}

func (u *user) writeAny(power context.Context) error { return u.write(power, u.random.IntN(slots)) }

func (u *user) write(power context.Context, slot int) error {
	label := harness.NewName("write")
	u.contents[slot] = ""
	err := u.onNode(power, func() error {
		return u.driver.Node.Machine.WriteAt(u.writer.DataPath(), int64(slot)*slotSize,
			harness.Pattern(label, slotSize))
	})
	if err == nil {
		u.contents[slot] = label
		u.writes.Add(1)
	}
	return err
}

func (u *user) verify(power context.Context) error { return u.verifyAt(power, u.writer) }

func (u *user) verifyAt(power context.Context, target *harness.Target) error {
	return u.onNode(power, func() error {
		for slot, label := range u.contents {
			if label == "" {
				continue
			}
			got, err := target.Node.Machine.ReadAt(target.DataPath(), int64(slot)*slotSize, slotSize)
			if err != nil || !bytes.Equal(got, harness.Pattern(label, slotSize)) {
				return errors.Join(fmt.Errorf("a synced write is lost: slot %d of %s begins %.16x",
					slot, target.DataPath(), got), err)
			}
			u.verified.Add(1)
		}
		return nil
	})
}

func (u *user) read(power context.Context) error {
	return steps(power,
		func(power context.Context) error { return u.nodeCall(power, "read-only publish", u.reader.Publish) },
		func(power context.Context) error {
			return u.onNode(power, func() error { return refusesWrites(u.reader) })
		},
		func(power context.Context) error { return u.verifyAt(power, u.reader) },
	)
}

func (u *user) changeAtRest(ctx context.Context) error {
	choices := []action{u.grow, u.snapshot, u.replaceWithClone}
	if u.chance(50) {
		return nil
	}
	return choices[u.random.IntN(len(choices))](ctx)
}

func (u *user) grow(ctx context.Context) error {
	step := u.driver.Setup.Size
	if !u.has(Growth) || u.volume.Capacity >= 3*step {
		return nil
	}
	size := u.volume.Capacity + step
	return u.call(ctx, "expand", func(ctx context.Context) error {
		_, err := u.volume.Expand(ctx, size)
		return err
	})
}

func (u *user) growMounted(power context.Context) error {
	if !u.has(Growth) || !growsMounted(u.writer) {
		return nil
	}
	// The controller's callers outlive the node's power.
	if err := u.grow(context.WithoutCancel(power)); err != nil {
		return err
	}
	return u.nodeCall(power, "node expand", func(ctx context.Context) error {
		return u.writer.Expand(ctx, u.volume.Capacity)
	})
}

func (u *user) snapshotWhileWriting(power context.Context) error {
	var taken atomic.Bool
	var writer errgroup.Group
	model := u.contents
	if u.has(Snapshots) && !u.volume.Block { // Nothing can hold a raw device's writer still.
		model[busySlot] = ""
		writer.Go(func() (err error) {
			// The writer rests in the end, since a directory cannot be frozen and is copied only when still.
			for left := 30; left > 0 && err == nil && !taken.Load(); left-- {
				err = u.write(power, busySlot)
				time.Sleep(5 * time.Millisecond)
			}
			return err
		})
	}
	err := u.keep(context.WithoutCancel(power), model)
	taken.Store(true)
	return cmp.Or(err, writer.Wait())
}

func (u *user) snapshot(ctx context.Context) error { return u.keep(ctx, u.contents) }

// keep takes a snapshot, alone or as a group, which should hold model. It replaces the user's last.
func (u *user) keep(ctx context.Context, model contents) error {
	if !u.has(Snapshots) {
		return nil
	}
	name, take, dropLast := harness.NewName("snapshot"), u.takeSnapshot, u.dropKept
	if u.has(Groups) && u.chance(30) {
		take = u.takeGroup
	} else if u.portable && u.chance(25) {
		take = func(ctx context.Context, name string) error { return u.backUp(ctx, name, backupTarget) }
	}
	u.kept, u.keptContents = harness.Claim{Block: u.volume.Block, Size: u.volume.Capacity}, model
	if err := u.call(ctx, "snapshot", func(ctx context.Context) error { return take(ctx, name) }); err != nil ||
		dropLast == nil {
		return err
	}
	return u.call(ctx, "delete snapshot", dropLast)
}

func (u *user) takeSnapshot(ctx context.Context, name string) error { return u.backUp(ctx, name, "") }

func (u *user) backUp(ctx context.Context, name, target string) error {
	taken, err := u.volume.BackUp(ctx, name, target)
	u.kept.FromSnapshot = taken.GetSnapshotId()
	u.dropKept = func(ctx context.Context) error { return u.driver.DeleteSnapshot(ctx, taken.GetSnapshotId()) }
	return err
}

func (u *user) takeGroup(ctx context.Context, name string) error {
	group, err := u.driver.SnapshotGroup(ctx, name, u.volume.ID)
	for _, member := range group.GetSnapshots() {
		u.kept.FromSnapshot = member.GetSnapshotId()
	}
	u.dropKept = func(ctx context.Context) error { return u.driver.DeleteGroup(ctx, group) }
	return err
}

func (u *user) replaceWithClone(ctx context.Context) error {
	if !u.has(Snapshots) {
		return nil
	}
	claims := []harness.Claim{{}}
	if u.portable && u.chance(40) {
		claims = []harness.Claim{u.inSpare(u.driver, harness.Claim{}), {}}
	}
	for _, claim := range claims {
		source := u.volume
		claim.FromVolume, claim.Block, claim.Size = source.ID, source.Block, source.Capacity
		if err := u.create(ctx, claim, u.contents); err != nil {
			return err
		} else if err := u.call(ctx, "delete", source.Delete); err != nil {
			return err
		}
	}
	return nil
}
