package repository

import (
	"net/http"
	"testing"

	"github.com/kopia/kopia/repo/blob"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/test/s3"
)

func hasReadOnlyKeys(t *testing.T, f *fronted) {
	f.reopen()
	for _, ignoresChecksums := range []bool{false, true} {
		deleted := make(chan bool, 1)
		f.Meddle(func(_ http.ResponseWriter, r *http.Request) bool {
			if r.Method == http.MethodDelete {
				deleted <- true
			}
			return ignoresChecksums && r.Method == http.MethodPut
		})
		must(t, f.Reach(t.Context()))
		volumes, err := f.storage(t.Context(), volumesDir)
		must(t, err)
		if left, err := blob.ListAllBlobs(t.Context(), volumes, ""); len(left) > 0 || err != nil || len(deleted) > 0 != ignoresChecksums {
			t.Errorf("the check made %d deletions and left %v, error %v", len(deleted), left, err)
		}
	}
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == http.MethodPut && s3.Refuse(w, r, http.StatusForbidden, "AccessDenied", "")
	})
	f.wantError(f.Reach(t.Context()), fault.Denied, "readOnly: true")
	f.ReadOnly = true
	must(t, f.Reach(t.Context()))
	f.wantError(f.prepare(), fault.Precondition, "has readOnly: true")
}

func TestAReadOnlyPathFailsItsCheckUnlessItIsMeantToBe(t *testing.T) {
	r := start(t)
	r.Path = t.TempDir()
	must(t, unix.Mount("", r.Path, "tmpfs", unix.MS_RDONLY, ""))
	defer func() { must(t, unix.Unmount(r.Path, 0)) }()
	if err := r.Reach(t.Context()); fault.Of(err) != fault.Denied {
		t.Error("the check gave", err)
	}
	r.ReadOnly = true
	must(t, r.Reach(t.Context()))
}

func TestAReadOnlyTargetLosesNothingEvenIfItCanBeWritten(t *testing.T) {
	r := start(t)
	r.backUp('a', chunks(1))
	_, before := r.files()
	r.ReadOnly = true
	if err := r.Delete(t.Context(), idOf('a')); fault.Of(err) != fault.Precondition {
		t.Error("the deletion gave", err)
	}
	must(t, r.Delete(t.Context(), idOf('b'))) // so that the content of a refused backup can go
	must(t, r.Maintain(t.Context()))
	if _, after := r.files(); after != before {
		t.Errorf("the target had\n%s\nand has\n%s", before, after)
	}
}
