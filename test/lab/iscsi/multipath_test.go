//go:build lab

package iscsi_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

var twoPortals = attributes{"portals": lab.SecondIP}

// wantMap ends the test unless the pod uses a multipath device with so many paths.
func wantMap(t testing.TB, guest *lab.Guest, pod *harness.Target, paths int) {
	t.Helper()
	stat, err := guest.Stat(pod.Path)
	harness.Must(t, err)
	device := stat.Dev
	if pod.Volume.Block {
		device = stat.Rdev
	}
	dir := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device))
	if uuid, err := guest.ReadFile(dir + "/dm/uuid"); !strings.HasPrefix(string(uuid), "mpath-") {
		t.Fatalf("the pod's device has the dm UUID %q, error %v; want a multipath device", uuid, err)
	}
	wantCount(t, guest, dir+"/slaves/*", paths)
}

// awaitPaths waits until the volume's health has a failed path of this gravity, or none for UNKNOWN.
func awaitPaths(t testing.TB, pod *harness.Target, want csi.VolumeHealthErrorType) {
	t.Helper()
	harness.Eventually(t, func() error {
		entries, err := pod.Health(t.Context())
		var got csi.VolumeHealthErrorType
		for _, entry := range entries {
			if entry.GetReason() == "PathFailed" {
				got = entry.GetStatus()
			}
		}
		if err != nil || got != want || (want == allPathsUp && len(entries) > 0) {
			return fmt.Errorf("got %v, error %w; want %v", entries, err, want)
		}
		return nil
	})
}

const (
	allPathsUp  = csi.VolumeHealthErrorType(0)
	onePathDown = csi.VolumeHealthErrorType_DEGRADED
	noPathUp    = csi.VolumeHealthErrorType_INACCESSIBLE
)

// partitioned is a master boot record with one partition, of 1 MiB.
func partitioned() []byte {
	const entry, linux = 446, 0x83
	sector := make([]byte, 512)
	sector[entry+4], sector[510], sector[511] = linux, 0x55, 0xaa
	binary.LittleEndian.PutUint32(sector[entry+8:], 2048)
	binary.LittleEndian.PutUint32(sector[entry+12:], 2048)
	return sector
}

func TestALateMapOfAPartitionedLUNIsUsedWhole(t *testing.T) {
	guest, target := multipathNode(t), newTarget(t)
	target.addDisk(1, partitioned())
	d := startOn(t, guest, harness.Setup{})
	v := target.block(d, 1, twoPortals)

	// multipathd hears of no disk while udev stands still.
	harness.Shell(t, guest.Machine, `kill -STOP "$(pgrep --oldest systemd-udevd)"`)
	staged := make(chan error, 1)
	go func() { staged <- v.Stage(t.Context(), d.Node) }()
	select {
	case err := <-staged:
		t.Errorf("the stage did not wait for the map: %v", err)
		staged <- err
	case <-time.After(3 * time.Second):
	}
	harness.Shell(t, guest.Machine, `kill -CONT "$(pgrep --oldest systemd-udevd)"`)
	harness.Must(t, <-staged)

	harness.Eventually(t, func() error {
		_, err := guest.Shell(`grep -q ^part1-mpath- /sys/block/dm-*/dm/uuid`)
		return err
	})
	pod := v.Mount(t, d.Node)
	wantMap(t, guest, pod, 2)
	if size, err := guest.Size(pod.Path); size != lunSize {
		t.Errorf("got %d bytes, error %v; want the whole LUN's %d", size, err, lunSize)
	}
	pod.Unmount(t)
	wantNothing(t, guest)

	// multipathd now knows the WWID, and maps even a lone path, which cannot then be used by itself.
	wantMap(t, guest, target.block(d, 1, nil).Mount(t, d.Node), 1)
}

func TestAMissingPathJoinsAtTheNextStage(t *testing.T) {
	guest, target := multipathNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	v := target.block(d, 1, attributes{"portals": lab.IP + ":3261"})
	pod := v.Mount(t, d.Node)
	wantMap(t, guest, pod, 1)
	awaitPaths(t, pod, onePathDown)

	tgtadm(t, "--mode portal --op new --param portal="+lab.IP+":3261")
	t.Cleanup(func() { tgtadm(t, "--mode portal --op delete --param portal="+lab.IP+":3261") })
	harness.Must(t, v.Stage(t.Context(), d.Node))
	wantMap(t, guest, pod, 2)
	awaitPaths(t, pod, allPathsUp)
	pod.Want(t, "lun1")
}

func TestUnstageOfAMapThatIsBusyOrAbsent(t *testing.T) {
	guest, target := multipathNode(t), newTarget(t, 1, 2)
	d := startOn(t, guest, harness.Setup{})
	v := target.block(d, 1, twoPortals)
	harness.Must(t, v.Stage(t.Context(), d.Node))
	device := "/dev/" + filepath.Base(wantCount(t, guest, dmMaps, 1)[0])

	loop := harness.Shell(t, guest.Machine, `losetup --find --show "$1"`, device)
	ctx, cancel := context.WithTimeout(once(t), 3*time.Second)
	defer cancel()
	if err := v.Unstage(ctx, d.Node); !harness.Transient(err) {
		t.Fatalf("got %v, want an error that is retried", err)
	}
	wantCount(t, guest, disks, 2)
	harness.WantData(t, guest.Machine, device, 0, labelled("lun1"))
	harness.Shell(t, guest.Machine, `losetup --detach "$1"`, loop)
	harness.Must(t, v.Unstage(t.Context(), d.Node))
	wantNothing(t, guest)

	harness.Must(t, v.Stage(t.Context(), d.Node))
	harness.Eventually(t, func() error {
		_, err := guest.Shell(`multipathd del map "$(cat /sys/block/dm-*/dm/name)"`)
		return err
	})
	harness.Must(t, v.Unstage(t.Context(), d.Node))
	wantNothing(t, guest)
}

func TestUnstageAfterTheTargetIsDeleted(t *testing.T) {
	guest, target := multipathNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	pod := target.block(d, 1, twoPortals).Mount(t, d.Node)
	target.admin("--mode target --op delete --force")
	awaitPaths(t, pod, noPathUp)

	// This read waits for a path, and holds the map open until the driver makes it fail.
	reader, err := guest.Start(machine.Command{Args: []string{"dd", "iflag=direct", "count=1", "of=/dev/null",
		"if=/dev/" + filepath.Base(wantCount(t, guest, dmMaps, 1)[0])}}, "/dev/null")
	harness.Must(t, err)
	harness.Eventually(t, func() error {
		_, err := guest.Shell(`ls -l /proc/"$1"/fd | grep -q /dev/dm-`, strconv.Itoa(reader.PID))
		return err
	})
	pod.Unmount(t)
	wantNothing(t, guest)
}
