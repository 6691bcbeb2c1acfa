// Package statefile keeps JSON files that state the version of their format under the key "version".
package statefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// maxMiB is far above the largest file, which holds a config. Only damage passes it.
const maxMiB = 16

// ErrVersion marks a file that another release wrote, and that must be left as it is.
var ErrVersion = errors.New("use the release that wrote it")

// Decode fills value from data, which must be of this version.
func Decode(data []byte, version int, value any) error {
	var header struct{ Version int }
	if err := json.Unmarshal(data, &header); err != nil {
		return err
	}
	if header.Version != version {
		return fmt.Errorf("it has format version %d, and this release reads %d; %w", header.Version, version, ErrVersion)
	}
	return json.Unmarshal(data, value)
}

// Load is Decode for the file at path.
func Load(path string, version int, value any) error {
	data, err := bounded.ReadFile(path, maxMiB)
	if err != nil {
		return err
	}
	return Decode(data, version, value)
}

// Save replaces the file at path with value, in one step that outlasts a power cut.
func Save(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return Write(path, data)
}

// Write is Save for text that is already encoded. A write that was cut short leaves a file whose name starts with a dot.
func Write(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	parent, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

// Remove removes the file at path, if there is one.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
