package mirror

import (
	"os"
	"sync"

	"github.com/hawser-csi/hawser/internal/data/tree"
)

// maxRemembered is how many windows a Memory holds. Their sums take 32 MiB, and cover 16 GiB of data.
const maxRemembered = 16 << 10

// Memory keeps the checksums of large files in the new volume from one pass to the next. The final pass, for which
// pods wait, then reads a changed file only in the old volume. A nil Memory keeps nothing.
type Memory struct {
	mu      sync.Mutex
	files   map[tree.Inode]remembered
	windows int
}

// windowSums are the checksums of whole windows of a file, by their offsets.
type windowSums map[int64][]uint64

// remembered holds while the file has not changed since.
type remembered struct {
	changed tree.Time
	sums    windowSums
}

// take returns what is known of a file, and forgets it, since the file is about to change.
func (m *Memory) take(file *os.File) windowSums {
	stat, err := tree.StatOf(file)
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.files[stat.Inode]
	delete(m.files, stat.Inode)
	if m.windows -= len(known.sums); err != nil || known.changed != stat.Changed {
		return nil
	}
	return known.sums
}

// note adds a window to the sums of a file that is being filled, if there is room.
func (m *Memory) note(file windowSums, offset int64, sums []uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.windows < maxRemembered {
		m.windows++
		file[offset] = sums
	}
}

// keep comes after the last change to a file.
func (m *Memory) keep(file *os.File, sums windowSums) error {
	stat, err := tree.StatOf(file)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.files == nil {
		m.files = map[tree.Inode]remembered{}
	}
	m.files[stat.Inode] = remembered{stat.Changed, sums}
	return err
}

// forget follows a failure, after which the volume may not hold what was written.
func (m *Memory) forget() {
	if m != nil {
		m.files, m.windows = nil, 0
	}
}
