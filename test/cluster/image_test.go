//go:build cluster

package cluster

import (
	"encoding/binary"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// inImage runs a shell script in a container of the driver's image, which has no program for it but Hawser's tools.
func inImage(t *testing.T, script string) string {
	t.Helper()
	return kubectl(t, append(nodePod(t, "node1"), "sh", "-ec", script)...)
}

func TestImageIsSmall(t *testing.T) {
	hawser(t)
	archive, err := os.Stat(os.Getenv("HAWSER_CLUSTER_DIR") + "/images/driver/hawser.tar")
	check(t, err)
	whole, companions := int(archive.Size()), 0
	const sizes = `python3 -c 'import os, sys; print(*map(os.path.getsize, sys.argv[1:]))' /usr/local/bin/hawser-*`
	for size := range strings.FieldsSeq(inImage(t, sizes)) {
		companions += number(t, size)
	}
	t.Logf("unpacked, the image is %.1f MB, of which the driver and its tools are %.1f MB",
		float64(whole)/1e6, float64(whole-companions)/1e6)
	if whole > 160e6 || whole-companions > 100e6 {
		t.Error("those must stay within 160 MB and 100 MB")
	}
}

func TestImageRunsEachOfItsPrograms(t *testing.T) {
	hawser(t)
	version := regexp.MustCompile(`appVersion: (.*)`).FindStringSubmatch(readFile(t, chart+"/Chart.yaml"))[1]
	type trial struct{ arguments, prints string }
	trials := map[string]trial{
		"hawser":     {"version", "hawser " + version},
		"blkid":      {"-V", "libblkid"},
		"mount":      {"-V", "libmount"},
		"mkfs.ext4":  {"-V", "EXT2FS"},
		"e2fsck":     {"-V", "EXT2FS"},
		"resize2fs":  {"/nothing", "while opening /nothing"},
		"mkfs.xfs":   {"-V", "mkfs.xfs version"},
		"xfs_growfs": {"-V", "xfs_growfs version"},
		"cryptsetup": {"benchmark --pbkdf argon2id --pbkdf-memory 64 --iter-time 1", "parallel threads"},
		"modprobe":   {"-V", "+ZSTD +XZ"},
		"lvm":        {"version", "LVM version"},
		"dmsetup":    {"help", "udevcookies"},
		"thin_check": {"-V", "1."},
		"thin_delta": {"-V", "1."},
		"mount.nfs":  {"server:/export /mnt -V", "nfs-utils"},
		"rpcinfo":    {"-T udp 127.0.0.1 status", "RPC: "},
		"rbd":        {"--version", "ceph version 18."},
		"rados":      {"--version", "ceph version 18."},
		"ceph":       {"--conf /dev/null -m 127.0.0.1:1 --client_mount_timeout 1 df", "connecting to the cluster"},
		"python3":    {"-c 'print(6 * 7)'", "42"},
		"sh":         {"-c 'echo $((6 * 7))'", "42"},
	}
	commands, err := os.ReadDir("../../cmd")
	check(t, err)
	for _, command := range commands {
		if strings.HasPrefix(command.Name(), "hawser-") {
			trials[command.Name()] = trial{"--help", command.Name()}
		}
	}
	for program, trial := range trials {
		out := inImage(t, program+" "+trial.arguments+" 2>&1 || true")
		if !strings.Contains(out, trial.prints) || strings.Contains(out, "not found") {
			t.Errorf("%s %s printed no %q:\n%s", program, trial.arguments, trial.prints, out)
		}
	}
	// Any other file there must be what one of those names links to.
	untried := inImage(t, `for file in /usr/bin/* /usr/sbin/* /usr/local/bin/*; do
		for name in `+strings.Join(slices.Collect(maps.Keys(trials)), " ")+`; do
			[ ! $file -ef $(command -v $name) ] || continue 2
		done
		echo $file
	done`)
	expect(t, "the programs that were not tried", untried, "")
}

func TestImageListsItsPackagesAndHasTheirLicences(t *testing.T) {
	hawser(t)
	listed := strings.Fields(inImage(t, `while read -r key name; do
		[ "$key" != Package: ] || { [ -s /usr/share/doc/$name/copyright ] && echo $name || echo $name:unlicensed; }
	done </var/lib/dpkg/status`))
	for _, name := range []string{"ca-certificates", "ceph-common", "libc6", "libssl3t64", "python3-prettytable"} {
		if !slices.Contains(listed, name) {
			t.Errorf("%s is not among %v", name, listed)
		}
	}
	expect(t, "without a licence", regexp.MustCompile(`\S+:unlicensed`).FindString(strings.Join(listed, " ")), "")
	expect(t, "the system", inImage(t, `. /etc/os-release; echo $ID $VERSION_ID`), "debian 13")
	inImage(t, "cd /usr/share/doc/hawser; test -s LICENSE -a -s modules/google.golang.org/grpc/LICENSE")
}

// The masks are the features that Linux 5.12 knows: see its fs/ext4/ext4.h and fs/xfs/libxfs/xfs_format.h.
func TestImageMakesFilesystemsThatTheOldestKernelMounts(t *testing.T) {
	ns := hawser(t)
	for _, fs := range []struct {
		class     string
		order     binary.ByteOrder
		magicAt   int
		magic     string
		knownBits map[int]uint32 // by the offset of a word of the superblock
	}{
		{"hawser-local", binary.LittleEndian, 0x438, "\x53\xef",
			map[int]uint32{0x45c: 0xfff, 0x460: 0x3e7d6, 0x464: 0xa77f}},
		{"hawser-xfs", binary.BigEndian, 0, "XFSB", map[int]uint32{208: 0, 212: 0xf, 216: 0x1f, 220: 0}},
	} {
		ns.claim(claim{name: fs.class, class: fs.class, size: "320Mi"})
		ns.start(pod{name: fs.class, claim: fs.class})
		device, err := os.Open(ns.sh(fs.class, `awk '$2 == "/data" {print $1}' /proc/mounts`))
		check(t, err)
		head := make([]byte, 4096)
		_, err = device.ReadAt(head, 0)
		check(t, device.Close())
		check(t, err)
		expect(t, fs.class+"'s magic number", string(head[fs.magicAt:][:len(fs.magic)]), fs.magic)
		for offset, known := range fs.knownBits {
			if unknown := fs.order.Uint32(head[offset:]) &^ known; unknown != 0 {
				t.Errorf("%s has the newer features %#x at byte %d", fs.class, unknown, offset)
			}
		}
	}
}
