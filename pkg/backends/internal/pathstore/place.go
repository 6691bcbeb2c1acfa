package pathstore

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends/internal/lease"
)

const (
	maxPath       = 512
	archivePrefix = "archived-"
)

// CheckPath says why a volume may not be kept in the directory that someone chose for it.
func CheckPath(dir string) error {
	if len(dir) > maxPath {
		return fmt.Errorf("is longer than %d bytes", maxPath)
	}
	if !utf8.ValidString(dir) || strings.ContainsFunc(dir, unicode.IsControl) {
		return fmt.Errorf("%q holds a character that cannot be printed", dir)
	}
	for i, name := range strings.Split(dir, "/") {
		switch {
		case name == "", name == ".", name == "..", len(name) > unix.NAME_MAX:
			return fmt.Errorf("%q is not a relative path of plain names", dir)
		case i == 0 && (strings.EqualFold(name, metaDir) || kindOf(name) != ""):
			return fmt.Errorf("%q starts with a name that the store keeps for itself", dir)
		}
	}
	return nil
}

// hasChosenPath reports whether the volume's directory has a name that another volume could ask for.
func (r record) hasChosenPath() bool { return kindOf(r.Handle) == volumeKind && r.Path != r.Handle }

func placeFile(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return placesDir + "/" + hex.EncodeToString(sum[:16])
}

// place points from a chosen directory to its volume. It counts only while that volume's record points back.
type place struct {
	versioned
	Volume string `json:"volume"`
}

// owner returns the handle of the volume that is kept in a chosen directory, if any is.
func (s openStore) owner(dir string) (string, error) {
	var p place
	if err := load(s.top, placeFile(dir), &p); err != nil {
		return "", tree.IgnoreMissing(err)
	}
	r, err := s.read(p.Volume)
	if err != nil || r.Path != dir {
		return "", tree.IgnoreMissing(err)
	}
	return r.Handle, nil
}

// checkFree refuses a place that exists or lies within another volume.
func (s openStore) checkFree(r record) error {
	for dir := r.Path; r.hasChosenPath() && dir != "."; dir = path.Dir(dir) {
		owner, err := s.owner(dir)
		if err != nil {
			return err
		}
		if owner != "" {
			return fault.Exists.Errorf("the directory %q overlaps %q, which holds the volume %s; choose another",
				r.Path, dir, owner)
		}
	}
	taken, err := s.top.Exists(r.Path)
	if errors.Is(err, unix.EXDEV) {
		return fault.Invalid.Errorf("%q lies in another filesystem, which is exported or mounted inside %s; "+
			"add a store whose path is that filesystem's", r.Path, s.Where)
	}
	if taken {
		return fault.Exists.Errorf("%q is already in %s and is not this volume; move it away, "+
			"or use it as an existing volume", r.Path, s.Where)
	}
	return err
}

// build makes a new volume, snapshot or group.
// The data appears in its place only after fill has made it complete and durable at the work path.
func (s openStore) build(ctx context.Context, r *record, fill func(work string) error) error {
	if err := s.discard(ctx, r.Handle); err != nil {
		return err
	}
	if err := s.checkFree(*r); err != nil {
		return err
	}
	err := fill(workPath(r.Handle))
	if lease.Lost(ctx) { // the work directory may be another controller's by now
		return context.Cause(ctx)
	}
	if err == nil {
		err = s.commit(*r)
	}
	if err != nil {
		if undo := s.discard(context.WithoutCancel(ctx), r.Handle); undo != nil {
			klog.FromContext(ctx).Error(undo, "Could not remove unfinished data", "handle", r.Handle)
		}
		return err
	}
	return s.syncPlace(*r)
}

func (s openStore) commit(r record) error {
	if r.hasChosenPath() {
		s.placing.Lock()
		defer s.placing.Unlock()
		if err := s.checkFree(r); err != nil {
			return err
		}
	}
	if err := save(s.top, recordFile(r.Handle), &r); err != nil {
		return err
	}
	if r.hasChosenPath() {
		if err := save(s.top, placeFile(r.Path), &place{versioned{formatVersion}, r.Handle}); err != nil {
			return err
		}
		if err := s.top.MkdirAll(path.Dir(r.Path), 0o755); err != nil {
			return err
		}
	}
	return s.move(workPath(r.Handle), r.Path)
}

// syncPlace makes the last step of build durable.
func (s openStore) syncPlace(r record) error { return s.top.Sync(path.Dir(r.Path)) }

// readOrMake returns the handle's record, and calls create if there is none.
func (s openStore) readOrMake(handle string, create func() (record, error)) (record, error) {
	r, err := s.read(handle)
	if errors.Is(err, os.ErrNotExist) {
		return create()
	} else if err != nil {
		return r, err
	}
	return r, s.syncPlace(r) // an earlier try may have died just before its own sync
}

// discard removes whatever a killed or failed call left of a handle. It leaves a finished volume or snapshot alone.
func (s openStore) discard(ctx context.Context, handle string) error {
	if _, err := s.read(handle); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if r, err := s.readEvenUnfinished(handle); err == nil {
		return s.removeRecord(ctx, r)
	}
	if err := s.top.RemoveFile(recordFile(handle)); err != nil {
		return err
	}
	return s.top.RemoveAll(ctx, workPath(handle))
}

// remove deletes a finished volume, snapshot or group, and disposes of its data as the record says.
func (s openStore) remove(ctx context.Context, r record) error {
	present, err := s.top.Exists(r.Path)
	switch {
	case !present, r.OnDelete == Retain:
	case r.OnDelete == Archive:
		err = s.move(r.Path, archiveName(r.Path))
	default:
		err = s.move(r.Path, workPath(r.Handle))
	}
	if err != nil {
		return err
	}
	if s.IsTemporary(r.Handle) {
		s.freeInSteps(ctx, memberPath(workPath(r.Handle), 0))
	}
	s.trimSources(r)
	return s.removeRecord(ctx, r)
}

// move renames a volume, whose pod may have protected its root.
func (s openStore) move(from, to string) error {
	err := s.top.Rename(from, to)
	if errors.Is(err, os.ErrPermission) {
		s.top.Unprotect(from)
		err = s.top.Rename(from, to)
	}
	return err
}

// archiveName ends in the time, since a claim of the same name may be archived again.
func archiveName(dir string) string {
	name := archivePrefix + strings.ReplaceAll(dir, "/", "-")
	now := time.Now().UTC().Format("-20060102T150405.000000Z")
	return strings.ToValidUTF8(name[:min(len(name), unix.NAME_MAX-len(now))], "") + now
}

// removeRecord removes the record, and then the data in the work directory.
func (s openStore) removeRecord(ctx context.Context, r record) error {
	if r.hasChosenPath() {
		if err := s.releasePlace(r); err != nil {
			return err
		}
	}
	if r.Project != 0 {
		// The limit means nothing once the project is empty, and quotas may have been turned off since.
		_ = r.Project.Limit(s.top.Fd(), 0)
	}
	if err := errors.Join(s.top.RemoveFile(stampFile(r.Handle)), s.top.RemoveFile(recordFile(r.Handle))); err != nil {
		return err
	}
	return s.top.RemoveAll(ctx, workPath(r.Handle))
}

// releasePlace gives up a chosen directory, and removes the parents that this leaves empty.
func (s openStore) releasePlace(r record) error {
	s.placing.Lock()
	defer s.placing.Unlock()
	for dir := path.Dir(r.Path); dir != "."; dir = path.Dir(dir) {
		if owner, err := s.owner(dir); err != nil || owner != "" || tree.IgnoreMissing(s.top.Rmdir(dir)) != nil {
			break
		}
	}
	if owner, err := s.owner(r.Path); err != nil || owner != "" && owner != r.Handle {
		return err
	}
	return s.top.RemoveFile(placeFile(r.Path))
}
