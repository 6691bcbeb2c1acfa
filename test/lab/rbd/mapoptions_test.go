//go:build lab

package rbd_test

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMapOptionsReachTheKernel(t *testing.T) {
	setup := newPlace(t).setup(t, 1)
	setup.Config = strings.Replace(setup.Config, lab.IP+"]",
		lab.IP+":3300], mapOptions: [ms_mode=secure, queue_depth=16]", 1)
	d := harness.Start(t, setup)
	for options, want := range map[string]string{
		"": "16 65536",
		"queue_depth=32,alloc_size=4096,notrim,rxbounce,notcp_nodelay," +
			"lock_timeout=5,osdkeepalive=9,osd_idle_ttl=90,read_from_replica=localize,compression_hint=none," +
			"crush_location=zone:a|region:b": "32 4096",
	} {
		claim := harness.Claim{Block: true, Parameters: map[string]string{"mapOptions": options}}
		pod := d.Volume(t, claim).Mount(t, d.Node)
		pod.Write(t, "data")
		pod.Want(t, "data")
		const show = `cd /sys/block/rbd0; echo $(cat mq/0/nr_tags queue/minimum_io_size)`
		if got := harness.Shell(t, d.Node.Machine, show); got != want {
			t.Errorf("%q: the queue's depth and the unit of allocation are %s, want %s", options, got, want)
		}
		pod.Unmount(t)
	}
}
