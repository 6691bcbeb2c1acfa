package catalog

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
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
		s := &Store{secretDir: t.TempDir()}
		if err := fill(filepath.Join(s.secretDir, "key")); err != nil {
			t.Fatal(err)
		}
		_, err := s.Secrets(t.Context(), nil)
		wantText(t, err, want, s.secretDir)
	}
	s := &Store{secretDir: t.TempDir()}
	err := files(2, 1<<20)(filepath.Join(s.secretDir, "key"))
	if secrets, readErr := s.Secrets(t.Context(), nil); errors.Join(err, readErr) != nil || len(secrets) != 2 {
		t.Errorf("a directory at the limit gave %v, %v", err, readErr)
	}
}

func TestSecretLookup(t *testing.T) {
	s := &Store{secretDir: t.TempDir()}
	lookUp := func(request map[string]string, want backends.Secrets) {
		t.Helper()
		if got, err := s.Secrets(t.Context(), request); err != nil || !maps.Equal(got, want) {
			t.Errorf("with %v: got %v, %v", request, got, err)
		}
	}
	if _, err := s.Secrets(t.Context(), nil); !errors.Is(err, fault.Precondition) {
		t.Errorf("an empty secretDir gave %v", err)
	}
	lookUp(map[string]string{"key": "asked\n"}, backends.Secrets{"key": "asked"})
	for name, value := range map[string]string{"username": "stored\r\n", "password": "old", "ca.crt": "ca", ".hidden": "x"} {
		if err := os.WriteFile(filepath.Join(s.secretDir, name), []byte(value), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	lookUp(nil, backends.Secrets{"username": "stored", "password": "old", "ca.crt": "ca"})
	lookUp(map[string]string{"password": "asked"}, backends.Secrets{"password": "asked", "ca.crt": "ca"})
	if err := os.WriteFile(filepath.Join(s.secretDir, "password"), []byte("rotated"), 0o600); err != nil {
		t.Fatal(err)
	}
	lookUp(map[string]string{"passphrase": "p"}, backends.Secrets{"username": "stored", "password": "rotated", "ca.crt": "ca"})
}

func wantText(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%q is missing from: %v", text, err)
		}
	}
}
