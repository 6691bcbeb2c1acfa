// Package bounded keeps what a program reads, and what it says about that, within limits.
package bounded

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
)

// ErrTooLarge marks input that passes its limit.
var ErrTooLarge = errors.New("larger than the limit")

// Read reads all of r, or fails as soon as that proves to be more than so many MiB.
func Read(r io.Reader, mebibytes int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(mebibytes)<<20+1))
	if len(data) > mebibytes<<20 {
		return nil, fmt.Errorf("%w of %d MiB", ErrTooLarge, mebibytes)
	}
	return data, err
}

// ReadFile is Read for a file that a program finds by itself, where a pipe or a device would keep it waiting.
func ReadFile(path string, mebibytes int) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	data, err := Read(file, mebibytes)
	if errors.Is(err, ErrTooLarge) {
		err = fmt.Errorf("%s is %w", path, err)
	}
	return data, err
}
