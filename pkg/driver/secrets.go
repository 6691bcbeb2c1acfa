package driver

import (
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// maxSecretBytes is Kubernetes' limit for a whole Secret.
const maxSecretBytes = 1 << 20

// notCredentials are the keys that a request and a secretDir may supply apart from the rest.
var notCredentials = []string{"passphrase", "ca.crt"}

// secrets returns the request's credentials, or else the store's. The two are never mixed.
func (s *store) secrets(ctx context.Context, request map[string]string) (backends.Secrets, error) {
	secrets, err := readSecretDir(s.secretDir)
	callOf(ctx).secrets.learn(slices.Collect(maps.Values(secrets))...)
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

// selfSufficient reports whether the store can be reached by a call that brings no secrets.
func selfSufficient(s *store) bool { return !s.traits.NeedsSecrets || s.secretDir != "" }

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
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") && !entry.IsDir() && err == nil {
			secrets[entry.Name()], err = readSecret(filepath.Join(dir, entry.Name()))
		}
	}
	if err == nil && len(secrets) == 0 {
		err = errors.New(dir + " is empty")
	}
	return secrets, err
}

func readSecret(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxSecretBytes+1))
	if len(data) > maxSecretBytes {
		return "", errors.New(path + " is larger than the limit of 1 MiB")
	}
	return trimSecret(string(data)), err
}

// trimSecret drops the line break that echo and editors add.
func trimSecret(value string) string { return strings.TrimRight(value, "\r\n") }
