package standby_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/test/harness"
)

func (p *pair) want(v *harness.Volume, label string) {
	p.t.Helper()
	pod := v.Mount(p.t, v.Node)
	pod.Want(p.t, label)
	pod.Unmount(p.t)
}

func TestAPromotionCopiesNothingAndOutlastsItsClaim(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.Volume(t, harness.Claim{}).Mount(t, p.a)
	v, once := pod.Volume, harness.Once(t.Context())
	pod.Write(t, "first")
	p.keep(0, v)
	p.a.Kill(t)

	listed, err := csi.NewControllerClient(p.on(p.b).Node).ListSnapshots(once, &csi.ListSnapshotsRequest{SnapshotId: snapshotOf(v)})
	harness.Must(t, err)
	if got := listed.GetEntries()[0].GetSnapshot(); !got.GetReadyToUse() || got.GetSizeBytes() != v.Capacity || got.GetSourceVolumeId() != v.ID {
		t.Errorf("the standby is listed as %v", got)
	}
	unfit := p.restoring(v)
	unfit.Size = 8 * harness.MiB
	harness.WantCode(t, second(p.Create(once, unfit)), codes.OutOfRange)
	if p.copyOf(v).Sealed {
		t.Error("a refused restore has sealed the standby")
	}

	promoted := p.Volume(t, p.restoring(v))
	shell(t, `[ "$1" -ef "$2" ]`, p.imageOf(promoted), p.dataOf(v.ID))
	p.b.Restart(t)
	if again := p.Volume(t, promoted.Claim); again.ID != promoted.ID || p.copyOf(v).PromotedTo != promoted.ID {
		t.Errorf("a retry gave %s, and the standby is %+v", again.ID, p.copyOf(v))
	}
	harness.WantCode(t, second(p.Create(once, p.restoring(v))), codes.FailedPrecondition, "has been promoted")
	wantFault(t, p.on(p.b).Unseal(once, v.ID), fault.Precondition, "was promoted")
	wantFault(t, second(p.on(p.b).Keep(once, p.setOf(often, v))), fault.Precondition, "was promoted")
	p.want(promoted, "first")
	taken, err := promoted.Snapshot(t.Context(), "")
	harness.Must(t, err)
	p.want(p.Volume(t, harness.Claim{Node: p.b, FromSnapshot: taken.GetSnapshotId()}), "first")

	harness.Must(t, promoted.Delete(t.Context()))
	pod = p.Volume(t, p.restoring(v)).Mount(t, p.b)
	pod.Want(t, "first")
	pod.Write(t, "second")
	wantFault(t, p.on(p.b).Drop(once, v.ID, false), fault.Precondition, "was promoted")
	harness.Must(t, p.on(p.b).Drop(once, v.ID, true))
	pod.Unmount(t)
	p.want(p.Volume(t, pod.Volume.Claim), "second")
}

func TestAPromotionThatWasKilledIsRepeatedOrLeavesNothing(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.Volume(t, harness.Claim{}).Mount(t, p.a)
	v := pod.Volume
	pod.Write(t, "kept")
	p.keep(0, v)
	// A volume whose data is still in the work directory is what a kill before the last step leaves.
	cutShort := func(claim harness.Claim) {
		promoted := p.Volume(t, claim)
		p.b.Kill(t)
		shell(t, `mv "$1" "${1%/*}/.hawser/work/"`, p.imageOf(promoted))
		p.b.Start(t)
	}
	same := p.restoring(v)
	cutShort(same)
	cutShort(same)
	promoted := p.Volume(t, p.restoring(v))
	p.want(promoted, "kept")
	harness.Must(t, promoted.Delete(t.Context()))
	cutShort(p.restoring(v))
	harness.Must(t, p.on(p.b).Drop(t.Context(), v.ID, true))
	if left, err := harness.LocalContents(diskOf(t, "node2") + "/*"); len(left) > 0 || err != nil {
		t.Errorf("the store holds %q: %v", left, err)
	}
}

func TestAPodsClaimsArePromotedAtTheSameTime(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	var set []*harness.Volume
	for range 4 {
		set = append(set, p.Volume(t, harness.Claim{}))
	}
	p.keep(often, set...)
	var claims errgroup.Group
	for _, v := range set {
		claims.Go(func() error { return second(p.Create(harness.Once(t.Context()), p.restoring(v))) })
	}
	harness.Must(t, claims.Wait())
}

func TestOnlyAnEncryptedClassTakesAnEncryptedStandby(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	v := p.Volume(t, harness.Claim{Parameters: map[string]string{"encrypted": "true"}})
	p.keep(0, v)
	plain := p.restoring(v)
	plain.Parameters, plain.Size = nil, 64*harness.MiB
	harness.WantCode(t, second(p.Create(harness.Once(t.Context()), plain)), codes.InvalidArgument, "encrypted")
	if promoted := p.Volume(t, p.restoring(v)); promoted.Capacity != v.Capacity {
		t.Errorf("the volume had %d bytes, and has %d", v.Capacity, promoted.Capacity)
	}
}

func TestAStandbyIsCopiedToAnotherStoreOrNode(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.Volume(t, harness.Claim{}).Mount(t, p.a)
	v := pod.Volume
	pod.Write(t, "kept")
	p.keep(0, v)
	pod.Write(t, "later")

	claim := p.restoring(v)
	claim.Parameters = inOther
	p.want(p.Volume(t, claim), "kept")
	ticket, err := p.on(p.b).Node.Grant(t.Context(), snapshotOf(v))
	harness.Must(t, err)
	claim = p.restoring(v)
	claim.Node = p.a
	elsewhere, err := p.Create(peers.WithTicket(t.Context(), ticket), claim)
	harness.Must(t, err)
	p.want(elsewhere, "kept")
	p.pass(v) // the standby goes on
}

func TestNoPassChangesASealedStandby(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	pod := p.raw(8, 1)
	v := pod.Volume
	p.keep(often, v)
	cutOff := standby.Seal{Volumes: []string{v.ID}, IfUnreachable: true}
	wantFault(t, second(p.on(p.b).Seal(t.Context(), cutOff)), fault.Precondition, "still answers")
	p.a.Link.Refuse()
	wantFault(t, second(p.on(p.b).Seal(t.Context(), cutOff)), fault.Precondition, "still answers")
	p.a.Link.Mend(t)
	p.awaitFresh(v)

	p.a.Link.Swallow() // as when the node's kernel lives, and its programs are starved
	wantFault(t, second(p.on(p.b).Seal(t.Context(), cutOff)), fault.Precondition, "still answers")
	p.a.Link.Vanish(t)
	cut := time.Now()
	p.scribble(pod, 2, 4) // the pod does not wait for the network
	p.await(v, "behind", func(c standby.Copy) bool { return c.Lag > 2*often })
	tooOld := standby.Seal{Volumes: cutOff.Volumes, MaxLag: often}
	wantFault(t, second(p.on(p.b).Seal(t.Context(), tooOld)), fault.Precondition, "behind")
	harness.Must(t, second(p.on(p.b).Seal(t.Context(), cutOff)))
	sealed := p.sum(v)
	if least := time.Since(cut); p.copyOf(v).Lag < least {
		t.Errorf("the lag is %v, %v after the last word from the volume's node", p.copyOf(v).Lag, least)
	}

	p.a.Link.Mend(t) // the pass that was held up arrives
	wantFault(t, second(p.on(p.b).Seal(t.Context(), cutOff)), fault.Precondition, "still answers")
	harness.Must(t, second(p.on(p.b).Seal(t.Context(), tooOld)))
	p.b.Restart(t)
	wantFault(t, p.tryPass(v), fault.Precondition, "sealed")
	if p.sum(v) != sealed || !p.copyOf(v).Sealed {
		t.Fatalf("the sealed standby has changed: %+v", p.copyOf(v))
	}
	p.unseal(v)
	p.awaitFresh(v)
	p.wantEqual(v)
}

func TestARecordOfALaterReleaseIsLeftAlone(t *testing.T) {
	t.Parallel()
	p := start(t, disks{})
	v, other := p.raw(8, 1).Volume, p.raw(8, 1).Volume
	p.keep(0, v)
	p.keep(0, other)
	p.b.Kill(t)
	harness.Must(t, os.WriteFile(p.recordOf(v), []byte(`{"version":2}`), 0o600))
	p.b.Start(t)
	wantFault(t, second(p.on(p.b).Keep(context.Background(), p.setOf(0, v))), fault.Precondition, "format version 2")
	wantFault(t, p.on(p.b).Drop(t.Context(), v.ID, false), fault.Precondition, "format version 2")
	p.pass(other)
}
