package catalog

import (
	"cmp"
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
	"github.com/hawser-csi/hawser/pkg/driver/internal/keys"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	// maxSecretMiB is Kubernetes' limit for a whole Secret.
	maxSecretMiB = 1
	// A projected volume may join several Secrets. What is past these limits is some other directory.
	maxSecretDirMiB     = 2
	maxSecretDirEntries = 1000
)

// Secrets returns the request's credentials, or else the store's. The two are never mixed.
func (s *Store) Secrets(ctx context.Context, request map[string]string) (backends.Secrets, error) {
	secrets, err := s.storedSecrets(ctx, request)
	if err != nil {
		return nil, err
	}
	if bringsCredentials(request) {
		maps.DeleteFunc(secrets, func(key, _ string) bool { return isCredential(key) })
	}
	maps.Copy(secrets, trimmed(request))
	maps.DeleteFunc(secrets, func(key, _ string) bool { return keys.IsPassphrase(key) })
	return secrets, nil
}

// Keys returns the source of a volume's passphrases.
func (s *Store) Keys(request map[string]string) keys.Source {
	return func(ctx context.Context) (keys.Passphrases, error) {
		stored, err := s.storedSecrets(ctx, request)
		found := keys.FromSecrets(trimmed(request), stored, !s.NodeLocal())
		if err = cmp.Or(err, found.Check()); err == nil {
			operation.Conceal(ctx, found.Previous...)
		}
		return found, err
	}
}

func (s *Store) storedSecrets(ctx context.Context, request map[string]string) (backends.Secrets, error) {
	secrets, err := ReadSecret(ctx, s.secretDir)
	if err != nil && !bringsCredentials(request) {
		return nil, fault.Precondition.Errorf("its secretDir cannot be read; mount the Secret there: %w", err)
	}
	return secrets, nil
}

// ReadSecret reads a mounted Secret, and hides its values from the operation's logs and errors.
func ReadSecret(ctx context.Context, dir string) (backends.Secrets, error) {
	secrets, err := readSecretDir(dir)
	operation.Conceal(ctx, slices.Collect(maps.Values(secrets))...)
	return secrets, err
}

// isCredential is false for the keys that a request and a secretDir may supply apart from the rest.
func isCredential(key string) bool { return key != "ca.crt" && !keys.IsPassphrase(key) }

func bringsCredentials(request map[string]string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(request)), isCredential)
}

func trimmed(secret map[string]string) map[string]string {
	values := make(map[string]string, len(secret))
	for key, value := range secret {
		values[key] = trimSecret(value)
	}
	return values
}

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
