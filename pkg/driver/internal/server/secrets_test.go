package server

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestASecretDirThatIsNoSecretIsRefused(t *testing.T) {
	files := func(count, size int) func(string) error {
		return func(path string) (err error) {
			for i := range count {
				err = errors.Join(err, os.WriteFile(fmt.Sprint(path, i), make([]byte, size), 0o600))
			}
			return err
		}
	}
	for want, fill := range map[string]func(path string) error{
		"limit of 1 MiB":        files(1, 1<<20+1),
		"2 MiB in all":          files(3, 1<<20),
		"1000 entries":          files(1001, 1),
		"is not a regular file": func(path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		s := &store{secretDir: t.TempDir()}
		if err := fill(filepath.Join(s.secretDir, "key")); err != nil {
			t.Fatal(err)
		}
		_, err := s.secrets(t.Context(), nil)
		wantText(t, err, want, s.secretDir)
	}
	s := &store{secretDir: t.TempDir()}
	err := files(2, 1<<20)(filepath.Join(s.secretDir, "key"))
	if secrets, readErr := s.secrets(t.Context(), nil); errors.Join(err, readErr) != nil || len(secrets) != 2 {
		t.Errorf("a directory at the limit gave %v, %v", err, readErr)
	}
}
