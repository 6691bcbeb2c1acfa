//go:build lab

package rbd_test

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestTwoControllers(t *testing.T) { conformance.TwoControllers(t, backend(t)) }

func TestALostControllersLeaseRunsOut(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t))
	v := d.Volume(t, harness.Claim{})
	start := time.Now()
	admin(t, `rados -p rbd -N "$1" lock get "hawser.v1.lease.$2" hawser.v1 \
		--lock-type shared --lock-tag LOST --lock-duration 8`, p.name, imageOf(v.ID))
	harness.WantCode(t, v.Delete(harness.Once(t.Context())), codes.Aborted, "another controller")
	harness.Must(t, v.Delete(t.Context()))
	if waited := time.Since(start); waited < 8*time.Second {
		t.Errorf("the lease held for only %v", waited)
	}
}

// A lease is a write, and deleting is how a full pool gets room.
func TestAVolumeIsDeletedFromAFullPool(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t))
	v := d.Volume(t, harness.Claim{})
	t.Cleanup(func() { admin(t, "ceph osd pool set-quota rbd max_objects 0") })
	admin(t, `ceph osd pool set-quota rbd max_objects 1
		timeout 100 sh -c 'until ceph osd pool ls detail | grep -q full_quota; do sleep 1; done'`)
	_, err := d.Create(harness.Once(t.Context()), harness.Claim{})
	harness.WantCode(t, err, codes.ResourceExhausted)
	harness.Must(t, v.Delete(t.Context()))
}
