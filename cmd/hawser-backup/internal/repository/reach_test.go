package repository

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

func TestReachJudgesThePassphraseAsABackupWouldAndWritesNothing(t *testing.T) {
	r := start(t)
	try := func(passphrase, previous string, want fault.Kind) {
		t.Helper()
		_, before := r.files()
		r.holds(passphrase, previous)
		if err := r.Reach(t.Context()); fault.Of(err) != want || (err == nil) != (want == "") {
			t.Errorf("%q after %q gave %v", passphrase, previous, err)
		}
		if _, after := r.files(); after != before {
			t.Errorf("%q after %q changed the target", passphrase, previous)
		}
	}
	try("typo", "", fault.Denied)
	try("second", "secret", "")
	sampled := backup.ID{Repository: samplePrefix + strings.Repeat("w", 22)}
	_, err := r.Prepare(t.Context(), sampled)
	must(t, err)
	try("second", "", "")
	try("secret", "", fault.Denied)

	r.Path = t.TempDir()
	try("any", "", "")
	r.Path = filepath.Join(r.Path, "absent")
	if err := r.Reach(t.Context()); fault.Of(err) != fault.Precondition {
		t.Errorf("a missing path gave %v", err)
	}
}
