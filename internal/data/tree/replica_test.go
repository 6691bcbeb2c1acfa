package tree_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/property"
)

// aDefaultACL lets the user 1234 in.
var aDefaultACL = []byte("\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x07\x00\xd2\x04\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x07\x00\xff\xff\xff\xff" + "\x20\x00\x05\x00\xff\xff\xff\xff")

// drawChange returns something that a pod might do. Few names make the changes meet, and many of them fail.
func drawChange(t *rapid.T, root string) func() {
	names := rapid.SampledFrom([]string{"a", "b", "c", "d", "d/a", "d/b", "d/d", "d/d/a", "c/a", "c/b"})
	a, b := root+"/"+names.Draw(t, "a"), root+"/"+names.Draw(t, "b")
	n := rapid.IntRange(0, 40).Draw(t, "n")
	write := func(data []byte) error {
		file, err := os.OpenFile(a, os.O_WRONLY|os.O_CREATE|unix.O_NOFOLLOW, 0o644)
		if err == nil {
			_, _ = file.WriteAt(data, int64(n)*3000)
		}
		return file.Close()
	}
	changes := []func() error{
		func() error { return write(harness.Pattern(b, 300*n)) },
		func() error { return write(harness.Pattern(a, 100)) },
		func() error { return write(make([]byte, 20000)) },
		func() error { return os.Truncate(a, int64(n)*1000) },
		func() error { return os.Mkdir(a, 0o755) },
		func() error { return os.RemoveAll(a) },
		func() error { return unix.Rename(a, b) },
		func() error { return unix.Renameat2(0, a, 0, b, unix.RENAME_EXCHANGE) },
		func() error { return os.Link(a, b) },
		func() error { return os.Symlink(fmt.Sprint("nowhere", n), a) },
		func() error { return os.Chmod(a, os.FileMode(0o700+n)) },
		func() error { return os.Lchown(a, n, n) },
		func() error { return unix.Lsetxattr(a, "user.note", []byte{byte(n)}, 0) },
		func() error { return unix.Lremovexattr(a, "user.note") },
		func() error { return unix.Lsetxattr(a, "system.posix_acl_default", aDefaultACL, 0) },
		func() error { return unix.Lremovexattr(a, "system.posix_acl_default") },
	}
	change := changes[rapid.IntRange(0, len(changes)-1).Draw(t, "change")]
	return func() { _ = change() }
}

// interrupting is a context that makes the next change whenever a pass checks it.
type interrupting struct {
	context.Context
	changes *[]func()
}

func (i interrupting) Err() error {
	if len(*i.changes) > 0 {
		(*i.changes)[0]()
		*i.changes = (*i.changes)[1:]
	}
	return nil
}

// pass begins in a new tick of the clock.
func pass(ctx context.Context, t *testing.T, top tree.Dir, replica *tree.Replica) (changed bool) {
	first, err := top.Touch(".")
	clock := first
	for err == nil && clock == first {
		clock, err = top.Touch(".")
	}
	must(t, err)
	result, err := replica.Pass(ctx, top, tree.PassTimes{Clock: clock, Landed: math.MaxInt64})
	must(t, err)
	return result.Changed
}

func TestAPassThatFindsNoChangeLeavesAnExactCopy(t *testing.T) {
	unkept := regexp.MustCompile(`atime {.*?} |sparse \w+ `)
	kept := func(root string) map[string]string {
		all := describe(t, root)
		for name, text := range all {
			head, data, _ := strings.Cut(text, `"`)
			all[name] = unkept.ReplaceAllString(head, "") + data
		}
		return all
	}
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			t.Parallel()
			_, dir := open(t, `truncate -s 300M img; mkfs.`+filesystem+` -q img; mkdir fs; mount -o loop img fs`)
			dir += "/fs"
			top, err := tree.OpenDir(dir)
			must(t, err)
			defer top.Close()
			property.Check(t, func(r *rapid.T) {
				replica := &tree.Replica{From: harness.NewName("from"), To: harness.NewName("to")}
				replica.Options.Reflink = true
				from := dir + "/" + replica.From
				must(t, os.MkdirAll(from+"/d/d", 0o755))
				for _, name := range []string{"/a", "/d/a", "/d/d/a"} {
					must(t, os.WriteFile(from+name, harness.Pattern(name, 9000), 0o644))
				}
				changes := rapid.SliceOfN(rapid.Custom(func(r *rapid.T) func() { return drawChange(r, from) }), 4, 12)
				for range 4 {
					during := changes.Draw(r, "changes")
					before := rapid.IntRange(0, len(during)).Draw(r, "before")
					for _, change := range during[:before] {
						change()
					}
					during = during[before:]
					pass(interrupting{t.Context(), &during}, t, top, replica)
				}
				if changed := pass(t.Context(), t, top, replica); changed && pass(t.Context(), t, top, replica) {
					r.Fatal("a pass found changes in a source that was left alone")
				}
				if got, want := kept(dir+"/"+replica.To), kept(from); !maps.Equal(got, want) {
					r.Fatalf("got\n%.200q\nwant\n%.200q", got, want)
				}
				digest, err := top.Copy(t.Context(), replica.To, harness.NewName("restored"), tree.CopyOptions{})
				if how := replica.Digest().Differs(digest); how != "" || err != nil {
					r.Fatalf("a restore finds that %s, error %v", how, err)
				}
			})
		})
	}
}

func TestALaterPassWritesOnlyTheBlocksThatChanged(t *testing.T) {
	top, dir := open(t, `mkdir from; head -c 1M /dev/urandom >from/changed; cp from/changed from/same`)
	replica := &tree.Replica{From: "from", To: "to"}
	pass(t.Context(), t, top, replica)
	must(t, machine.Local.WriteAt(dir+"/from/changed", 5000, []byte("new")))
	counters := func() (read, written int64) {
		text, err := os.ReadFile("/proc/self/io")
		must(t, err)
		_, err = fmt.Sscanf(string(text), "rchar: %d\nwchar: %d", &read, &written)
		must(t, err)
		return read, written
	}
	readBefore, writtenBefore := counters()
	pass(t.Context(), t, top, replica)
	if read, written := counters(); read-readBefore > 2*harness.MiB+8192 || written-writtenBefore > 8192 {
		t.Errorf("the pass read %d bytes and wrote %d", read-readBefore, written-writtenBefore)
	}
	harness.Shell(t, machine.Local, `diff -r "$1/from" "$1/to"`, dir)
}

// All records that end in their own CRC have the same CRC. Postgres's control file is such a record.
func TestAPassFindsAHiddenChangeThatKeepsTheCRC(t *testing.T) {
	_, dir := open(t, `mkdir from; mount -t tmpfs memory from; truncate -s 8 from/record`)
	memory, err := tree.OpenDir(dir + "/from")
	must(t, err)
	defer memory.Close()
	file, err := os.OpenFile(dir+"/from/record", os.O_RDWR, 0)
	must(t, err)
	defer file.Close()
	record, err := unix.Mmap(int(file.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(record)) }()
	replica := &tree.Replica{From: "record", To: "copy"}
	for _, polynomial := range []uint32{crc32.Castagnoli, crc32.Castagnoli, crc32.IEEE, crc32.IEEE} {
		record[0]++
		binary.LittleEndian.PutUint32(record[4:], crc32.Checksum(record[:4], crc32.MakeTable(polynomial)))
		if !pass(t.Context(), t, memory, replica) {
			t.Errorf("a pass missed the record %x", record)
		}
	}
}

// No test can stall a page fault, so a write to the copy stands for the difference that such a fault leaves.
func TestAReflinkThatAFaultMayHaveOutlastedIsMadeOnceMore(t *testing.T) {
	t.Parallel()
	_, dir := open(t, `truncate -s 300M img; mkfs.xfs -q img; mkdir fs; mount -o loop img fs; echo new >fs/from`)
	top, err := tree.OpenDir(dir + "/fs")
	must(t, err)
	defer top.Close()
	stat, err := top.Lstat("from")
	must(t, err)
	replica, changed := &tree.Replica{From: "from", To: "to", Options: tree.CopyOptions{Reflink: true}}, stat.Ctim.Nano()
	_, err = replica.Pass(t.Context(), top, tree.PassTimes{Clock: changed + 1})
	must(t, err)
	must(t, machine.Local.WriteAt(dir+"/fs/to", 0, []byte("old")))
	later := changed + 2*tree.LongestFault.Nanoseconds()
	for _, want := range []bool{true, false} {
		result, err := replica.Pass(t.Context(), top, tree.PassTimes{Clock: later, Faulted: later})
		if must(t, err); result.Changed != want {
			t.Errorf("whether the pass found a change is %t", result.Changed)
		}
	}
	harness.Shell(t, machine.Local, `cmp "$1/from" "$1/to"`, dir+"/fs")
}
