package tree

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/fault"
)

// Policy decides what a copy of a file may lose, for snapshots, clones, restores and moves alike.
// Users read it in docs/tasks/copies.md, "What files keep".
//
// A copy keeps all of an Entry or fails, since losing a part is losing data, and losing an ACL can let more users in.
// The exceptions are the attributes that are never copied or are dispensable, and owners if AllowOwnerLoss is set.
type Policy struct {
	// AllowOwnerLoss is for a filesystem that lets nobody set an owner. Each file keeps the owner that it is made with.
	AllowOwnerLoss bool
}

const (
	// An NFS server shows an nfsACL for every file.
	nfsACL                = "system.nfs4_acl"
	accessACL, defaultACL = "system.posix_acl_access", "system.posix_acl_default"
)

// neverCopied are the attributes that are neither read nor written.
var neverCopied = []string{
	// The label names the pods that may use a volume, and is set when the volume is mounted.
	"security.selinux",
	// xfs lists each ACL under these names too. Another filesystem would keep them after the ACL has changed,
	// and a later copy to xfs would bring the old ACL back.
	"trusted.SGI_ACL_FILE", "trusted.SGI_ACL_DEFAULT",
}

// incidental are the attributes that say nothing of their own about a file.
var incidental = []string{
	// The node or the filesystem adds these.
	"security.SMACK64", "security.ima", "security.evm", "btrfs.compression",
	// These repeat an ACL that is listed too, or are only for auditing.
	"system.nfs4_dacl", "system.nfs4_sacl",
}

// Dispensable reports whether a file means the same without an extended attribute.
// A filesystem that does not support such an attribute may leave it out.
func Dispensable(name string, value []byte) bool {
	switch name {
	case accessACL:
		const header, entry = 4, 8
		return len(value) <= header+3*entry // the owner, the group and others
	case nfsACL:
		return namesNobody(value)
	}
	return slices.Contains(incidental, name)
}

// namesNobody reports whether an NFS 4 ACL has only the three principals of a mode, as servers show for any file.
// It is a count and then entries: a type, flags, a mask, and a name with its length (RFC 7530, section 6.2.1).
func namesNobody(acl []byte) bool {
	const word, beforeName = 4, 16
	if len(acl) < word {
		return len(acl) == 0
	}
	count, rest := binary.BigEndian.Uint32(acl), acl[word:]
	for range count {
		if len(rest) < beforeName {
			return false
		}
		length := int(binary.BigEndian.Uint32(rest[beforeName-word:]))
		end := beforeName + (length+word-1)/word*word
		if end > len(rest) ||
			!slices.Contains([]string{"OWNER@", "GROUP@", "EVERYONE@"}, string(rest[beforeName:][:length])) {
			return false
		}
		rest = rest[end:]
	}
	return true
}

func (p Policy) mode(e Entry) uint32 {
	if p.AllowOwnerLoss {
		return e.Mode &^ (unix.S_ISUID | unix.S_ISGID) // these bits would grant the rights of another user
	}
	return e.Mode
}

// ErrOwnerRefused means that root may not give a file its owner, as on an export with root_squash.
var ErrOwnerRefused = errors.New("the new volume does not let root set an owner")

// SetOwner is the first step of Apply.
func (p Policy) SetOwner(file *os.File, e Entry) error {
	if p.AllowOwnerLoss {
		return nil
	}
	err := unix.Fchownat(int(file.Fd()), "", int(e.UID), int(e.GID), unix.AT_EMPTY_PATH)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOTSUP) {
		err = fmt.Errorf("%w: %w", ErrOwnerRefused, err)
	}
	return blame(err, "the owner %d:%d", e.UID, e.GID)
}

// Apply gives an open or pinned file the entry's owner, extended attributes, mode and times.
// The owner comes first, since setting it clears capabilities and the set-id bits.
func (p Policy) Apply(file *os.File, e Entry) error {
	if err := p.SetOwner(file, e); err != nil {
		return err
	}
	for _, xattr := range e.Xattrs {
		if err := setXattr(file, string(xattr.Name), xattr.Value); err != nil {
			return blame(err, "the attribute %.300q of %d bytes", xattr.Name, len(xattr.Value))
		}
	}
	if e.Type() != unix.S_IFLNK {
		mode := p.mode(e) &^ unix.S_IFMT
		if err := setMode(file, mode); err != nil {
			return blame(err, "the mode %o", mode)
		}
	}
	return setTimes(file, e)
}

func setTimes(file *os.File, e Entry) error {
	times := []unix.Timespec{{Sec: e.Accessed[0], Nsec: e.Accessed[1]}, {Sec: e.Modified[0], Nsec: e.Modified[1]}}
	return blame(unix.UtimesNanoAt(int(file.Fd()), "", times, unix.AT_EMPTY_PATH), "the time of access or modification")
}

// setMode goes through /proc only for a pinned file, since that lookup takes as long as the change itself.
func setMode(file *os.File, mode uint32) error {
	if err := unix.Fchmod(int(file.Fd()), mode); !errors.Is(err, unix.EBADF) {
		return err
	}
	return unix.Chmod(pathOf(file), mode)
}

func setXattr(file *os.File, name string, value []byte) error {
	if slices.Contains(neverCopied, name) { // backups of earlier releases have these attributes
		return nil
	}
	err := unix.Setxattr(pathOf(file), name, value, 0)
	switch {
	case errors.Is(err, unix.ENOTSUP) && Dispensable(name, value):
		return nil
	case errors.Is(err, unix.ENOSPC) && hasRoom(file): // as ext4 says when a file's attributes outgrow one block
		return unix.E2BIG
	}
	return err
}

// hasRoom reports whether the file's filesystem has far more free space than any attribute takes.
func hasRoom(file *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(file.Fd()), &fs) == nil && int64(fs.Bavail)*fs.Frsize > 16*XattrMax
}

// Kept reports whether a copy has its source's owner, mode, size and modification time, to the second.
// Some filesystems accept these and then ignore them.
func (p Policy) Kept(source, copied Entry) bool {
	return (p.AllowOwnerLoss || copied.UID == source.UID && copied.GID == source.GID) &&
		(copied.Mode == p.mode(source) || copied.Type() == unix.S_IFLNK) &&
		copied.Size == source.Size && copied.Modified[0] == source.Modified[0]
}

// refusals are the errors with which a filesystem says that it could never hold something.
var refusals = map[unix.Errno]string{
	unix.ENOTSUP:      "is not supported",
	unix.EINVAL:       "is not valid there",
	unix.EILSEQ:       "has a name in another encoding",
	unix.EEXIST:       "has a name that the filesystem takes for another's",
	unix.EMLINK:       "makes too many links",
	unix.ENAMETOOLONG: "is too long",
	unix.E2BIG:        "is too large",
	unix.ERANGE:       "is too large",
	unix.EFBIG:        "is too large",
	unix.EOVERFLOW:    "is too large",
}

// partError is a failure to write one part of an entry, such as its owner.
type partError struct {
	part string
	err  error
}

func (e partError) Error() string { return e.part + ": " + e.err.Error() }
func (e partError) Unwrap() error { return e.err }

// blame says which part of an entry an error is about.
func blame(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return partError{fmt.Sprintf(format, args...), err}
}

// Blame marks an error from creating the entry's file or writing its data, for Explain.
func (e Entry) Blame(err error) error {
	switch {
	case e.Again:
		return blame(err, "a hard link")
	case e.IsDir():
		return blame(err, "a directory")
	case e.HasData():
		return blame(err, "a file whose size is %d bytes", e.Size)
	case e.Type() == unix.S_IFLNK:
		return blame(err, "a symlink of %d bytes", len(e.Target))
	}
	return blame(err, "a special file")
}

// Explain adds an entry's path to an error. The result is final if the filesystem cannot hold a part of the entry.
func Explain(path string, err error) error {
	refused, _ := errors.AsType[partError](err)
	errno, _ := errors.AsType[unix.Errno](refused.err)
	if refusals[errno] == "" {
		return fmt.Errorf("%q: %w", bounded.Text(path), err)
	}
	return fault.Precondition.Errorf("the target's filesystem cannot hold %q: %s %s; use a class whose filesystem "+
		"can, such as one like the source's", bounded.Text(path), refused.part, refusals[errno])
}
