package pathstore

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"testing"

	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestARoundProvesNothingWhileAWriteToItsBlocksIsInFlight(t *testing.T) {
	const write = `dd if=/dev/urandom of="$1" bs=4k seek="$2" count=1 oflag=direct`
	dir := filepath.Join(harness.Dir(t), "disk")
	harness.Shell(t, machine.Local, `mkdir "$1"; truncate -s 32M "$1.img"; mkfs.ext4 -q "$1.img"
		mount -o loop "$1.img" "$1"; truncate -s 1M "$1/image"`, dir)
	defer func() { harness.Must(t, machine.Local.Unmount(dir)) }()
	harness.Must(t, loop.Borrow(dir+"/image", func(device string) {
		log, err := writelog.Follow(dir + "/image")
		harness.Must(t, err)
		defer log.Close()
		image := &imageCopy{source: source{Shape: Shape{Size: harness.MiB}}, log: log}
		image.refresh = func(context.Context) error { return nil }
		c := &catchUp{images: []*imageCopy{image}}
		for block, provable := range map[string]bool{"1": false, "2": true} {
			harness.Shell(t, machine.Local, write, device, "1")
			_, err = fsfreeze.Freeze(dir) // the loop driver's next write waits for the thaw
			harness.Must(t, err)
			var writer sync.WaitGroup
			writer.Go(func() { _, _ = machine.Local.Shell(write, device, block) })
			thaw := func() { _, _ = fsfreeze.Thaw(dir); writer.Wait() }
			defer thaw()
			harness.Eventually(t, func() error {
				_, err := machine.Local.Shell(`grep -qv ' 0$' /sys/block/"$1"/inflight`, filepath.Base(device))
				return err
			})
			if _, err := c.prove(t.Context(), 0, 0); (err == nil) != provable || err != nil && !errors.Is(err, errNeverStill) {
				t.Errorf("with block 1 stale and block %s in flight, got %v", block, err)
			}
			thaw()
			_, err = c.prove(t.Context(), 0, 0)
			harness.Must(t, err)
		}
	}))
}
