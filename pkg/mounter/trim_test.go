package mounter

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestAnOldKernelTrimsEachGroupOfAnXFSOnce(t *testing.T) {
	dir := harness.Dir(t)
	harness.Shell(t, machine.Local, `cd "$1"; mkdir xfs; truncate -s 10G image
		mkfs.xfs -q -d agcount=4 image; mount -o loop image xfs`, dir)
	defer func() { harness.Must(t, machine.Local.Unmount(dir+"/xfs")) }()

	// The test's own thread, which ends with it, now takes the kernel for a Linux 2.6.
	const uname26 = 0x20000
	runtime.LockOSThread()
	if _, _, errno := unix.Syscall(unix.SYS_PERSONALITY, uname26, 0, 0); errno != 0 {
		t.Fatal(errno)
	}
	steps := 0
	for offset := int64(0); offset < 10*harness.GiB; steps++ {
		step, err := Trim(dir+"/xfs", offset)
		harness.Must(t, err)
		offset = step.Next
	}
	if steps != 4 {
		t.Errorf("four groups took %d steps", steps)
	}
}
