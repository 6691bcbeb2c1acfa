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

// rados waits for room, and says nothing.
func TestAFullPoolIsNamed(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t))
	v := d.Volume(t, harness.Claim{})
	t.Cleanup(func() {
		admin(t, `ceph osd pool set-quota rbd max_objects 0
			timeout 100 sh -c 'while ceph osd pool ls detail | grep -q full_quota; do sleep 1; done'`)
	})
	admin(t, `ceph osd pool set-quota rbd max_objects 1
		timeout 100 sh -c 'until ceph osd pool ls detail | grep -q full_quota; do sleep 1; done'`)
	_, err := d.Create(harness.Once(t.Context()), harness.Claim{})
	harness.WantCode(t, err, codes.ResourceExhausted, "quota")
	harness.WantCode(t, v.Delete(harness.Once(t.Context())), codes.ResourceExhausted, "quota")
}

// The volume's snapshot may be deleted before the killed delete is retried, with or without a clone that outlives it.
func TestADeleteKilledInItsRenameIsFinished(t *testing.T) {
	const prelude = `ns=$1 old=$2 new=hawser-deleted-$(rbd info "rbd/$1/$2" | sed -n 's/.*\bid: //p')
		copy() { rados -p rbd -N "$ns" get "rbd_id.$1" - | rados -p rbd -N "$ns" put "rbd_id.$2" -; }; `
	for step, remains := range map[string]string{
		"copied":  `copy "$old" "$new"`,
		"entered": `rbd rename "rbd/$ns/$old" "rbd/$ns/$new"; copy "$new" "$old"`,
	} {
		for _, meanwhile := range []string{"nothing", "snapshot deleted", "snapshot restored and deleted"} {
			t.Run(step+", "+meanwhile, func(t *testing.T) {
				p := newPlace(t)
				d := harness.Start(t, p.setup(t))
				v := d.Volume(t, harness.Claim{})
				id := snapshot(t, v)
				if meanwhile == "snapshot restored and deleted" {
					d.Volume(t, harness.Claim{FromSnapshot: id})
				}
				admin(t, prelude+remains, p.name, imageOf(v.ID))
				if meanwhile != "nothing" {
					harness.Must(t, d.DeleteSnapshot(t.Context(), id))
				}
				harness.Must(t, v.Delete(harness.Once(t.Context())))
				if meanwhile == "nothing" {
					d.Volume(t, harness.Claim{FromSnapshot: id})
				}
			})
		}
	}
}

func TestAGrowthThatAnotherControllerMadeFirstIsKept(t *testing.T) {
	setup, bin := newPlace(t).setup(t), harness.Dir(t)+"/bin"
	const twice = `#!/bin/sh
		key=$(cat)
		[ "$1" != resize ] || printf %s "$key" | /usr/bin/rbd "$@"
		printf %s "$key" | /usr/bin/rbd "$@"`
	admin(t, `mkdir "$1"; printf '%s\n' "$2" >"$1/rbd"; chmod +x "$1/rbd"`, bin, twice)
	setup.Nodes = []harness.Host{{Env: []string{"PATH=" + bin + ":/usr/sbin:/usr/bin"}}}
	v := harness.Start(t, setup).Volume(t, harness.Claim{})
	if _, err := v.Expand(harness.Once(t.Context()), 2*v.Size); err != nil || v.Capacity != 2*v.Size {
		t.Errorf("the volume has %d bytes, error %v", v.Capacity, err)
	}
}
