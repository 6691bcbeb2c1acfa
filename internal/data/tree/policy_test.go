package tree_test

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/property"
)

// These mount a filesystem at the directory target. ramfs has no extended attributes.
const (
	ramfs = `mkdir target; mount -t ramfs none target`
	ext4  = `mkdir target; truncate -s 32M disk; mkfs.ext4 -q -b 4096 disk; mount -o loop disk target`
	xfs   = `mkdir target; truncate -s 300M disk; mkfs.xfs -q disk; mount -o loop disk target`
)

// restore builds the entry as dir/file, as a restore would.
func restore(t *testing.T, top tree.Dir, e tree.Entry) error {
	t.Helper()
	dir, err := top.Path()
	must(t, err)
	target, err := tree.OpenDir(dir + "/target")
	must(t, err)
	defer target.Close()
	must(t, target.RemoveAll(t.Context(), "root"))
	builder := target.NewBuilder("root", tree.CopyOptions{})
	e.Name, e.Mode = []byte("file"), cmp.Or(e.Mode, unix.S_IFREG|0o660)
	for _, e := range []tree.Entry{{Mode: unix.S_IFDIR | 0o755}, {Name: []byte("dir"), Mode: unix.S_IFDIR | 0o755}, e} {
		if err == nil {
			err = builder.Enter(e)
		}
	}
	for range 3 {
		if err == nil {
			err = builder.Leave()
		}
	}
	return cmp.Or(err, builder.Close())
}

func with(name string, value []byte) tree.Entry {
	return tree.Entry{Xattrs: []tree.Xattr{{Name: []byte(name), Value: value}}}
}

func wantUnfit(t *testing.T, err error, what string) {
	t.Helper()
	if fault.Of(err) != fault.Precondition || errors.Is(err, unix.ENOSPC) ||
		!strings.Contains(err.Error(), `"dir/file"`) || !strings.Contains(err.Error(), what) {
		t.Errorf("got %v, want a final error that names dir/file and %s", err, what)
	}
}

// posixACL takes a tag and its permissions for each entry.
func posixACL(entries ...[2]uint16) []byte {
	acl := []byte{2, 0, 0, 0}
	for _, e := range entries {
		acl = append(acl, byte(e[0]), 0, byte(e[1]), 0, 42, 0, 0, 0)
	}
	return acl
}

func nfsACL(principals ...string) []byte {
	acl := binary.BigEndian.AppendUint32(nil, uint32(len(principals)))
	for _, who := range principals {
		acl = binary.BigEndian.AppendUint32(append(acl, make([]byte, 12)...), uint32(len(who)))
		acl = append(append(acl, who...), make([]byte, -len(who)&3)...)
	}
	return acl
}

func TestNoAttributeIsDroppedThatSaysSomething(t *testing.T) {
	const owner, user, group, mask, others = 1, 2, 4, 16, 32
	top, _ := open(t, ramfs)
	for name, value := range map[string][]byte{
		// The mode shows the mask as the group's, so without the ACL the group could write.
		"system.posix_acl_access": posixACL([][2]uint16{{owner, 6}, {user, 6}, {group, 0}, {mask, 6}, {others, 0}}...),
		"system.nfs4_acl":         nfsACL("OWNER@", "alice@example.com", "GROUP@", "EVERYONE@"),
		"security.capability":     {1, 0, 0, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
		"user.checksum":           []byte("sum"),
	} {
		wantUnfit(t, restore(t, top, with(name, value)), name)
	}
	for name, value := range map[string][]byte{
		"system.posix_acl_access": posixACL([][2]uint16{{owner, 6}, {group, 6}, {others, 0}}...),
		"system.nfs4_acl":         nfsACL("OWNER@", "GROUP@", "EVERYONE@"),
		"security.selinux":        []byte("system_u:object_r:container_file_t:s0\x00"),
		"btrfs.compression":       []byte("zstd"),
	} {
		if err := restore(t, top, with(name, value)); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAnSELinuxLabelIsNeitherReadNorWritten(t *testing.T) {
	const name, label = "security.selinux", "system_u:object_r:container_file_t:s0:c1,c2\x00"
	top, dir := open(t, ext4)
	must(t, restore(t, top, with(name, []byte(label))))
	file, err := os.Open(dir + "/target/root/dir/file")
	must(t, err)
	defer file.Close()
	value := make([]byte, tree.XattrMax)
	if n, err := unix.Fgetxattr(int(file.Fd()), name, value); err == nil && string(value[:n]) == label {
		t.Error("the restored file has its source's label")
	}
	must(t, unix.Fsetxattr(int(file.Fd()), name, []byte(label), 0))
	var e tree.Entry
	if err := e.ReadExtras(file); err != nil || len(e.Xattrs) > 0 {
		t.Errorf("read %q, error %v", e.Xattrs, err)
	}
}

// Other filesystems keep xfs's own form of an ACL as a plain attribute, which stays when the ACL is removed.
func TestAnACLThatWasRemovedDoesNotComeBackOnXFS(t *testing.T) {
	const owner, user, group, mask, others = 1, 2, 4, 16, 32
	top, dir := open(t, xfs)
	stale := []byte{0, 0, 0, 5}
	for _, tag := range []byte{owner, user, group, mask, others} {
		stale = append(stale, 0, 0, 0, tag, 0, 0, 0, 42, 0, 6, 0, 0)
	}
	must(t, restore(t, top, with("trusted.SGI_ACL_FILE", stale)))
	if _, err := unix.Getxattr(dir+"/target/root/dir/file", "system.posix_acl_access", nil); !errors.Is(err, unix.ENODATA) {
		t.Errorf("the copy of a file with no ACL has one; error %v", err)
	}
}

func TestACopyOnXFSKeepsItsACLs(t *testing.T) {
	const owner, user, group, mask, others = 1, 2, 4, 16, 32
	_, dir := open(t, xfs+`; mkdir target/from`)
	names := []string{"system.posix_acl_access", "system.posix_acl_default"}
	acl := posixACL([][2]uint16{{owner, 7}, {user, 6}, {group, 0}, {mask, 6}, {others, 0}}...)
	for _, name := range names {
		must(t, unix.Setxattr(dir+"/target/from", name, acl, 0))
	}
	target, err := tree.OpenDir(dir + "/target")
	must(t, err)
	defer target.Close()
	must(t, copyTree(t.Context(), target, "from", "to"))
	for _, name := range names {
		if size, err := unix.Getxattr(dir+"/target/to", name, nil); size != len(acl) {
			t.Errorf("%s has %d bytes, error %v", name, size, err)
		}
	}
}

func TestAnNFSACLIsDispensableOnlyIfItIsWholeAndNamesNobody(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		who := rapid.SampledFrom([]string{"OWNER@", "GROUP@", "EVERYONE@", "1000", "OWNER@example.com"})
		principals := rapid.SliceOfN(who, 1, 5).Draw(t, "principals")
		acl := nfsACL(principals...)
		kept := len(acl) - rapid.IntRange(0, len(acl)-4).Draw(t, "dropped")
		want := kept == len(acl) && !strings.ContainsAny(strings.Join(principals, ""), "1.")
		if got := tree.Dispensable("system.nfs4_acl", acl[:kept]); got != want {
			t.Fatalf("got %v", got)
		}
	})
}

func TestAnEntryThatDoesNotFitIsNamedInAFinalError(t *testing.T) {
	link := tree.Entry{Mode: unix.S_IFLNK | 0o777, Target: []byte(strings.Repeat("x", 1200))}
	for _, c := range []struct {
		target, what string
		entry        tree.Entry
	}{
		{ext4, "user.big", with("user.big", make([]byte, 5000))},
		{ext4, "size", tree.Entry{Size: 1 << 50}},
		{xfs, "1200 bytes", link},
		{xfs, "user.huge", with("user.huge", make([]byte, 70000))},
	} {
		t.Run(c.what, func(t *testing.T) {
			top, _ := open(t, c.target)
			wantUnfit(t, restore(t, top, c.entry), c.what)
		})
	}
}

func TestAFullDiskIsNotBlamedOnAnEntry(t *testing.T) {
	top, _ := open(t, ext4+`; mkdir target/root; head -c 4096 /dev/zero >target/root/room
		dd if=/dev/zero of=target/full bs=4K 2>/dev/null || sync; dd if=/dev/zero of=target/rest bs=4K 2>/dev/null || sync`)
	if err := restore(t, top, with("user.fits", make([]byte, 3000))); !errors.Is(err, unix.ENOSPC) || fault.Of(err) != "" {
		t.Errorf("got %v, want a lack of space", err)
	}
}

func TestAttributesThatCannotBeListedAreAFinalError(t *testing.T) {
	top, dir := open(t, xfs+`; : >target/file`)
	for i := range 300 {
		must(t, unix.Setxattr(dir+"/target/file", fmt.Sprintf("user.%0240d", i), nil, 0))
	}
	target, err := tree.OpenDir(dir + "/target")
	must(t, err)
	defer target.Close()
	if _, err := target.Send(t.Context(), "file", top.NewBuilder("copy", tree.CopyOptions{})); fault.Of(err) != fault.Precondition ||
		!strings.Contains(err.Error(), `"file"`) {
		t.Errorf("got %v, want a final error that names the file", err)
	}
}
