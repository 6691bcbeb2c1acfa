//go:build lab

package iscsi_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	lunSize   = 32 * harness.MiB
	noStores  = "stores: {}"
	iscsiPort = 3260
)

// plainNode has no multipathd.
func plainNode(t testing.TB) *lab.Guest {
	t.Helper()
	guest := lab.Node(t, 2)
	guest.AtBoot(t, lab.QuickCryptsetup)
	return withoutRecords(t, guest)
}

// multipathNode has the two settings that ask most of a driver: multipathd makes no map unasked, and I/O waits for a
// path for ever.
func multipathNode(t testing.TB) *lab.Guest {
	t.Helper()
	guest := lab.Node(t, 1)
	guest.AtBoot(t, lab.QuickCryptsetup)
	guest.AtBoot(t, `printf '%s\n' 'defaults {' 'find_multipaths strict' 'polling_interval 1' \
			'fast_io_fail_tmo 1' '}' 'overrides {' 'no_path_retry queue' '}' >/etc/multipath.conf
		multipathd
		until multipathd show daemon >/dev/null; do sleep 0.5; done`)
	return withoutRecords(t, guest)
}

// withoutRecords fails a test that leaves a record in open-iscsi's database. The harness looks for sessions and
// devices.
func withoutRecords(t testing.TB, guest *lab.Guest) *lab.Guest {
	t.Helper()
	t.Cleanup(func() { wantNoRecords(t, guest) })
	return guest
}

func wantNoRecords(t testing.TB, guest *lab.Guest) {
	t.Helper()
	wantCount(t, guest, "/etc/iscsi/*/hawser*", 0)
}

const (
	sessions = "/sys/class/iscsi_session/*"
	disks    = "/sys/block/sd*"
	dmMaps   = "/sys/block/dm-*"
)

func wantCount(t testing.TB, guest *lab.Guest, pattern string, want int) []string {
	t.Helper()
	found, err := guest.Glob(pattern)
	harness.Must(t, err)
	if len(found) != want {
		t.Fatalf("%s: got %q, want %d", pattern, found, want)
	}
	return found
}

// wantNothing asks at once, since an OK or a clear error must mean that all is gone.
func wantNothing(t testing.TB, guest *lab.Guest) {
	t.Helper()
	for _, pattern := range []string{sessions, disks, dmMaps} {
		wantCount(t, guest, pattern, 0)
	}
	wantNoRecords(t, guest)
}

func startOn(t testing.TB, guest *lab.Guest, setup harness.Setup, env ...string) *harness.Driver {
	t.Helper()
	host := guest.Host()
	host.Env = env
	setup.Nodes = []harness.Host{host}
	if setup.Config == "" {
		setup.Config = noStores
	}
	return harness.Start(t, setup)
}

func once(t testing.TB) context.Context { return harness.Once(t.Context()) }

// A target is one of tgt's, which lasts for a test.
type target struct {
	t       testing.TB
	id, iqn string
}

var targetCount, diskCount int

// newTarget has a disk at each of the LUNs, whose label is "lun" and the number.
func newTarget(t testing.TB, luns ...int) target {
	t.Helper()
	lab.TGT.Start(t)
	targetCount++
	g := target{t, strconv.Itoa(targetCount), fmt.Sprint("iqn.2000-01.test.lab:target", targetCount)}
	g.admin("--mode target --op new --targetname " + g.iqn)
	t.Cleanup(func() {
		_, _ = machine.Local.Run("tgtadm", "--mode", "target", "--op", "delete", "--force", "--tid", g.id)
	})
	g.admin("--mode target --op bind --initiator-address ALL")
	for _, number := range luns {
		g.addDisk(number, labelled(fmt.Sprint("lun", number)))
	}
	return g
}

func (g target) admin(args string) {
	g.t.Helper()
	tgtadm(g.t, "--tid "+g.id+" "+args)
}

func tgtadm(t testing.TB, args string) {
	t.Helper()
	_, err := machine.Local.Run(strings.Fields("tgtadm " + args)...)
	harness.Must(t, err)
}

// labelled is what a block volume holds after a Write of the label.
func labelled(label string) []byte { return harness.Pattern(label, 64*harness.KiB) }

// addDisk gives the LUN a disk with a new identity, which begins with the data, and returns its file.
func (g target) addDisk(number int, data []byte, options ...string) string {
	g.t.Helper()
	diskCount++
	file := fmt.Sprint("/tmp/disk", diskCount)
	harness.Must(g.t, errors.Join(os.WriteFile(file, data, 0o600), os.Truncate(file, lunSize)))
	g.admin(fmt.Sprintf("--mode logicalunit --op new --lun %d --backing-store %s %s",
		number, file, strings.Join(options, " ")))
	g.admin(fmt.Sprintf("--mode logicalunit --op update --lun %d --params scsi_id=%08d", number, diskCount))
	return file
}

func (g target) swapDisk(number int, label string) {
	g.t.Helper()
	g.admin(fmt.Sprint("--mode logicalunit --op delete --lun ", number))
	g.addDisk(number, labelled(label))
}

type attributes = map[string]string

// block returns a raw block volume that names the LUN in its attributes.
func (g target) block(d *harness.Driver, number int, extra attributes) *harness.Volume {
	all := attributes{"backend": "iscsi", "targetPortal": lab.IP, "iqn": g.iqn, "lun": strconv.Itoa(number)}
	maps.Copy(all, extra)
	return d.Static(harness.NewName("pv"), all, harness.Claim{Block: true, Size: lunSize})
}

func (g target) filesystem(d *harness.Driver, number int, extra attributes) *harness.Volume {
	v := g.block(d, number, extra)
	v.Block = false
	return v
}

// setHostDefault changes a line of the guest's iscsid.conf for one test.
func setHostDefault(t testing.TB, guest *lab.Guest, line string) {
	t.Helper()
	const file = "/etc/iscsi/iscsid.conf"
	before, err := guest.ReadFile(file)
	harness.Must(t, err)
	harness.Must(t, guest.WriteFile(file, []byte(string(before)+line+"\n"), 0o600))
	t.Cleanup(func() { harness.Must(t, guest.WriteFile(file, before, 0o600)) })
}

// keepWriting writes and syncs until stop is called, which fails the test if a write did.
func keepWriting(t testing.TB, pod *harness.Target) (stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() {
		var err error
		for err == nil && ctx.Err() == nil {
			err = pod.TryWrite("steady")
			pause(ctx)
		}
		done <- err
	}()
	return func() {
		t.Helper()
		cancel()
		harness.Must(t, <-done)
		pod.Want(t, "steady")
	}
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(100 * time.Millisecond):
	}
}
