package promises

import (
	"errors"
	"os"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness"
)

// Kubelet binds a raw volume's target to a path of its own, and asks for stats there.
func TestRawVolumeHasStatsWhereKubeletAsks(t *testing.T) {
	r := start(t)
	v, other := r.Volume(t, harness.Claim{Block: true}), r.Volume(t, harness.Claim{Block: true})
	other.Mount(t, r.Node)
	for _, target := range []*harness.Target{
		v.Mount(t, r.Node), v.Publish(t, r.Node, harness.Pod{Name: "reader", ReadOnly: true}),
	} {
		bound := *target
		bound.Path = r.path(harness.NewName("pod"))
		harness.Must(t, errors.Join(
			os.WriteFile(bound.Path, nil, 0o600), unix.Mount(target.Path, bound.Path, "", unix.MS_BIND, "")))
		t.Cleanup(func() { harness.Must(t, unix.Unmount(bound.Path, 0)) })

		size, err := r.Node.Machine.Size(bound.Path)
		harness.Must(t, err)
		if usage, err := bound.Usage(r.once, csi.VolumeUsage_BYTES); err != nil || usage.GetTotal() != size {
			t.Errorf("got %v and %v, want %d bytes", usage, err, size)
		}
		bound.Volume = other
		if _, err := bound.Usage(r.once, csi.VolumeUsage_BYTES); status.Code(err) != codes.NotFound {
			t.Errorf("for another volume got %v, want NotFound", err)
		}
	}
}
