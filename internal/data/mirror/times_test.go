package mirror

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestAWriteThatLeavesTheChangeTimeAloneIsCopied(t *testing.T) {
	p := newPair(t, "")
	harness.Must(t, unix.Mount("", p.from, "tmpfs", 0, ""))
	defer func() { harness.Must(t, unix.Unmount(p.from, 0)) }()
	p.change(`printf zero >file`)
	file, err := os.OpenFile(p.from+"/file", os.O_RDWR, 0)
	harness.Must(t, err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, len("zero"), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	harness.Must(t, err)
	defer func() { harness.Must(t, unix.Munmap(mapped)) }()

	copy(mapped, "once")
	time.Sleep(2 * tick)
	p.pass(Options{})
	copy(mapped, "more")
	p.pass(Options{Final: true})
	if got, err := os.ReadFile(p.to + "/file"); string(got) != "more" {
		t.Errorf("the new volume has %q, error %v", got, err)
	}
}
