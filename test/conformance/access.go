package conformance

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

// refusesWrites returns an error unless a write fails because the target is read-only.
func refusesWrites(target *harness.Target) error {
	err := target.TryWrite("forbidden")
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
		return nil
	}
	return errors.Join(fmt.Errorf("a write to the read-only target %s was not refused as such", target.Path), err)
}

func wantReadOnly(t *testing.T, target *harness.Target) {
	t.Helper()
	harness.Must(t, refusesWrites(target))
}

func readOnlyBesideWriter(t *testing.T, r rig) {
	d := r.start(t)
	r.claim.MountFlags = []string{"noexec"}
	v := d.Volume(t, r.claim)
	harness.Must(t, v.Attach(t.Context(), d.Node))
	harness.Must(t, v.Stage(t.Context(), d.Node))
	before := v.Publish(t, d.Node, harness.Pod{Name: "before", ReadOnly: true})
	writer := v.Publish(t, d.Node, harness.Pod{Name: "writer"})
	after := v.Publish(t, d.Node, harness.Pod{Name: "after", ReadOnly: true})

	for _, reader := range []*harness.Target{before, after} {
		writer.Write(t, reader.Name)
		wantReadOnly(t, reader)
		reader.Want(t, reader.Name)
		if stat, err := d.Node.Machine.Statfs(reader.Path); !v.Block && (err != nil || stat.Flags&unix.ST_NOEXEC == 0) {
			t.Errorf("the read-only mount lost noexec: flags %#x, error %v", stat.Flags, err)
		}
	}
	for _, pod := range []harness.Pod{{Name: "before"}, {Name: "writer", ReadOnly: true}} {
		harness.WantCode(t, v.Target(d.Node, pod).Publish(t.Context()), codes.AlreadyExists)
	}

	harness.Must(t, before.Unpublish(t.Context()))
	writer.Write(t, "last")
	harness.Must(t, writer.Unpublish(t.Context()))
	wantReadOnly(t, after)
	after.Want(t, "last")
}

// readerOnlyMode publishes without the readonly field, as Kubernetes does for such a mode.
func readerOnlyMode(t *testing.T, r rig) {
	d := r.start(t)
	target := r.mount(t, d, "first")
	target.Unmount(t)
	v := target.Volume
	v.Mode = harness.ReadOnlyOnce
	v.Mount(t, d.Node)
	harness.Must(t, target.Publish(t.Context()))
	wantReadOnly(t, target)
	if !v.Block && r.has(OwnFilesystem) {
		wantReadOnlyWhenRebound(t, target)
	}
	target.Want(t, "first")
	target.Unmount(t)

	v.Mode = harness.ReadWriteOnce
	v.Mount(t, d.Node).Write(t, "writable again")
}

// wantReadOnlyWhenRebound does what a container runtime does for a pod that asks for a writable volume.
func wantReadOnlyWhenRebound(t *testing.T, target *harness.Target) {
	t.Helper()
	node, inPod := target.Node.Machine, *target
	inPod.Path = filepath.Join(target.Node.Dir, "container")
	harness.Must(t, node.MkdirAll(inPod.Path))
	harness.Must(t, node.Mount(target.Path, inPod.Path, "", unix.MS_BIND, ""))
	defer func() { harness.Must(t, node.Unmount(inPod.Path)) }()
	harness.Must(t, node.Mount("", inPod.Path, "", unix.MS_BIND|unix.MS_REMOUNT, ""))
	wantReadOnly(t, &inPod)
}

func onePodAcrossRestart(t *testing.T, r rig) {
	d := r.start(t)
	r.claim.Mode = harness.ReadWriteOncePod
	first := r.mount(t, d, "first")
	second := first.Volume.Target(d.Node, harness.Pod{Name: "second"})
	harness.WantCode(t, second.Publish(t.Context()), codes.FailedPrecondition)
	d.Node.Restart(t)
	harness.WantCode(t, second.Publish(t.Context()), codes.FailedPrecondition)
	wantMounts(t, d.Node, second.Path, 0)

	harness.Must(t, first.Publish(t.Context()))
	harness.Must(t, first.Unpublish(t.Context()))
	harness.Must(t, second.Publish(t.Context()))
	second.Want(t, "first")
}

func refusesDeleteInUse(t *testing.T, r rig) {
	d := r.start(t)
	target := r.mount(t, d, "first")
	harness.WantCode(t, target.Volume.Delete(t.Context()), codes.FailedPrecondition)
	target.Want(t, "first")
	target.Write(t, "second")
	target.Unmount(t)
	harness.Must(t, target.Volume.Delete(t.Context()))
}

func refusesSecondNode(t *testing.T, r rig) {
	d, first, second := r.startTwoNodes(t)
	target := r.mount(t, d, "first")
	v := target.Volume
	wantRefused(t, v, first, second)
	d.Controller.Restart(t)
	wantRefused(t, v, first, second)
	target.Write(t, "still held")

	target.Unmount(t)
	v.Mount(t, second).Want(t, "still held")
}

// wantRefused tries a volume on another node, and then withdraws that node, which must not disturb the holder.
func wantRefused(t *testing.T, v *harness.Volume, holder, other *harness.Server) {
	t.Helper()
	err := v.Attach(t.Context(), other)
	if err == nil { // A backend may attach on the node.
		err = v.Stage(t.Context(), other)
	}
	harness.WantCode(t, err, codes.FailedPrecondition)
	// Some backends know a node only by an identity in its id.
	names := []string{holder.Name}
	for _, tag := range tagValue.FindAllStringSubmatch(holder.NodeID, -1) {
		names = append(names, tag[1])
	}
	if !slices.ContainsFunc(names, func(name string) bool { return strings.Contains(err.Error(), name) }) {
		t.Errorf("%v: does not name the holder as one of %q", err, names)
	}
	harness.Must(t, v.Unstage(t.Context(), other))
	harness.Must(t, v.Detach(t.Context(), other))
}

var tagValue = regexp.MustCompile(`=([^,]+)`)

func nodesShareWrites(t *testing.T, r rig) {
	d, _, second := r.startTwoNodes(t)
	r.claim.Mode = harness.ReadWriteMany
	here := r.mount(t, d, "first")
	there := here.Volume.Mount(t, second)
	there.Want(t, "first")
	there.Write(t, "second")
	here.Want(t, "second")
	here.Unmount(t)
	there.Write(t, "alone")
	there.Want(t, "alone")
}

// nodesBeginAtOnce gives a new volume to the pods of a Deployment.
func nodesBeginAtOnce(t *testing.T, r rig) {
	d, first, second := r.startTwoNodes(t)
	r.claim.Mode = harness.ReadWriteMany
	v := d.Volume(t, r.claim)
	var stages errgroup.Group
	for _, node := range d.Nodes {
		harness.Must(t, v.Attach(t.Context(), node))
	}
	for _, node := range d.Nodes {
		stages.Go(func() error { return v.Stage(t.Context(), node) })
	}
	harness.Must(t, stages.Wait())
	here, there := v.Publish(t, first, harness.Pod{}), v.Publish(t, second, harness.Pod{})
	here.Write(t, "first")
	there.Want(t, "first")
	there.Write(t, "second")
	here.Want(t, "second")
}

func nodesShareReads(t *testing.T, r rig) {
	d, _, _ := r.startTwoNodes(t)
	if !r.has(OwnFilesystem) {
		r.claim.Mode = harness.ReadWriteMany // Some backends must know at creation that a volume will be shared.
	}
	writer := r.mount(t, d, "first")
	writer.Unmount(t)
	writer.Volume.Mode = harness.ReadOnlyMany
	for _, node := range d.Nodes {
		reader := writer.Volume.Mount(t, node)
		wantReadOnly(t, reader)
		reader.Want(t, "first")
	}
}
