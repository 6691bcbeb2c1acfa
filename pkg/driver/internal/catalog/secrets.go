package catalog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// maxSecretMiB is Kubernetes' limit for a whole Secret.
	maxSecretMiB = 1
	// A projected volume may join several Secrets. What is past these limits is some other directory.
	maxSecretDirMiB     = 2
	maxSecretDirEntries = 1000
)

// notCredentials are the keys that a request and a secretDir may supply apart from the rest.
var notCredentials = []string{"passphrase", "ca.crt"}

// Secrets returns the request's credentials, or else the store's. The two are never mixed.
func (s *Store) Secrets(ctx context.Context, request map[string]string) (backends.Secrets, error) {
	secrets, err := readSecretDir(s.secretDir)
	operation.Conceal(ctx, slices.Collect(maps.Values(secrets))...)
	if slices.ContainsFunc(slices.Collect(maps.Keys(request)), isCredential) {
		maps.DeleteFunc(secrets, func(key, _ string) bool { return isCredential(key) })
	} else if err != nil {
		return nil, fault.Precondition.Errorf("its secretDir cannot be read; mount the Secret there: %w", err)
	}
	for key, value := range request {
		secrets[key] = trimSecret(value)
	}
	return secrets, nil
}

func isCredential(key string) bool { return !slices.Contains(notCredentials, key) }

// SelfSufficient reports whether the store can be reached by a call that brings no secrets.
func (s *Store) SelfSufficient() bool { return !s.Traits.NeedsSecrets || s.secretDir != "" }

// readSecretDir reads a mounted Secret: a file for each key, beside kubelet's own entries, which start with a dot.
func readSecretDir(dir string) (backends.Secrets, error) {
	secrets := backends.Secrets{}
	if dir == "" {
		return secrets, nil
	}
	// Kubelet swaps this link to rotate, so reading through it cannot pair an old user with a new password.
	if current, err := filepath.EvalSymlinks(filepath.Join(dir, "..data")); err == nil {
		dir = current
	}
	entries, err := secretDirEntries(dir)
	if err != nil {
		return secrets, err
	}
	total := 0
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") || entry.IsDir() {
			continue
		}
		data, err := bounded.ReadFile(filepath.Join(dir, entry.Name()), maxSecretMiB)
		if err != nil {
			return secrets, err
		}
		if total += len(data); total > maxSecretDirMiB<<20 {
			return secrets, fmt.Errorf("%s holds more than the limit of %d MiB in all", dir, maxSecretDirMiB)
		}
		secrets[entry.Name()] = trimSecret(string(data))
	}
	if len(secrets) == 0 {
		return secrets, errors.New(dir + " is empty")
	}
	return secrets, nil
}

// secretDirEntries is os.ReadDir with a limit.
func secretDirEntries(dir string) ([]os.DirEntry, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	entries, err := file.ReadDir(maxSecretDirEntries + 1)
	switch {
	case errors.Is(err, io.EOF):
		return nil, nil
	case len(entries) > maxSecretDirEntries:
		return nil, fmt.Errorf("%s has more than the limit of %d entries", dir, maxSecretDirEntries)
	}
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, err
}

// trimSecret drops the line break that echo and editors add.
func trimSecret(value string) string { return strings.TrimRight(value, "\r\n") }
