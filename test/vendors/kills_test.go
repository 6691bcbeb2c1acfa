package vendors

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
)

// midData is the stage at which the node is going through the device. Any other is a request to the system.
const midData = "data"

var scratchName = regexp.MustCompile(`^(hawser-tmp-|ht)`)

// stages are the instants at which a backup or a restore is cut short.
type stages struct{ backup, restore []string }

func TestNothingIsLeftOfAKill(t *testing.T) {
	t.Parallel()
	killAt(t, portworx, stages{backup: []string{midData}, restore: []string{midData}})
}

// killAt kills the controller, which loses its state, or the only node. The scratch volume must go with nobody asking,
// also while the node is dead. A retry must then give all of the data, and leave nothing else.
func killAt(t *testing.T, v vendor, at stages) {
	for _, victim := range []string{"controller", "node"} {
		t.Run(victim, func(t *testing.T) {
			s := v.start(t)
			s.Nodes = s.Nodes[:1]
			b := startBacking(t, s)
			source := b.Volume(t, harness.Claim{}).Mount(t, b.Node)
			source.Write(t, "kept")
			source.Unmount(t)
			var id string
			for _, stage := range at.backup {
				name := harness.NewName("backup")
				b.killDuring(victim, stage, func(ctx context.Context) error {
					taken, err := source.Volume.BackUp(ctx, name, target)
					id = taken.GetSnapshotId()
					return err
				})
				b.wantOnly(source.Volume)
				b.wantWhole(harness.Claim{FromSnapshot: id})
			}
			for _, stage := range at.restore {
				claim := harness.Claim{Name: harness.NewName("restored"), FromSnapshot: id}
				b.killDuring(victim, stage, func(ctx context.Context) error {
					_, err := b.Create(ctx, claim)
					return err
				})
				b.wantWhole(claim)
				b.wantOnly(source.Volume)
			}
		})
	}
}

func (b backing) wantWhole(claim harness.Claim) {
	b.t.Helper()
	pod := b.Volume(b.t, claim).Mount(b.t, b.Node)
	pod.Want(b.t, "kept")
	pod.Unmount(b.t)
	harness.Must(b.t, pod.Volume.Delete(b.t.Context()))
}

func (b backing) killDuring(victim, stage string, call func(context.Context) error) {
	b.t.Helper()
	b.t.Logf("killing the %s at %s", victim, stage)
	ctx, leave := context.WithCancel(b.t.Context())
	defer leave()
	var finish func() error
	if stage == midData {
		finish = b.duringData(func() error { return call(ctx) })
	} else {
		finish = b.during(stage, func() error { return call(ctx) })
	}
	leave()
	noScratch := func(name string) bool { return !scratchName.MatchString(name) }
	if victim == "node" {
		b.Node.Kill(b.t)
		_ = finish()
		b.wantNoneBut(noScratch)
		b.Node.Start(b.t)
	} else {
		b.Controller.Kill(b.t)
		_ = finish()
		b.replaceController()
	}
	b.wantNoneBut(noScratch)
	b.AwaitNodes(b.t)
	// The first answers may be the failure of the work that was cut short.
	harness.Eventually(b.t, func() error { return call(b.t.Context()) })
}

// duringData begins a call, and returns once the node has read a part of a device.
func (b backing) duringData(call func() error) (finish func() error) {
	b.t.Helper()
	before, ended := b.bytesRead(), make(chan error, 1)
	go func() { ended <- call() }()
	for b.bytesRead() < before+16*harness.MiB {
		select {
		case err := <-ended:
			b.t.Fatalf("the call ended before the node read the device: %v", err)
		case <-time.After(time.Millisecond):
		}
	}
	return func() error { return <-ended }
}

var bytesRead = regexp.MustCompile(`rchar: (\d+)`)

func (b backing) bytesRead() int64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", b.Node.Process().PID))
	harness.Must(b.t, err)
	n, err := strconv.ParseInt(string(bytesRead.FindSubmatch(text)[1]), 10, 64)
	harness.Must(b.t, err)
	return n
}
