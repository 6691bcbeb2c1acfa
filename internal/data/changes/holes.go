package changes

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Allocated emits the parts of an extent of a file that are not holes, from the start of the extent's first block.
func Allocated(file *os.File, within Extent) Source {
	return func(emit func(Extent) error) error {
		for from := within.Offset - within.Offset%BlockSize; ; {
			start, stop, err := nextData(file, from, within.End())
			if err != nil || start == within.End() {
				return err
			}
			if err := emit(Between(start, stop)); err != nil {
				return err
			}
			from = stop
		}
	}
}

// nextData returns the first range between from and end that is not a hole. The range starts at end if there is none.
// A nil file is all hole.
func nextData(file *os.File, from, end int64) (start, stop int64, err error) {
	if file == nil {
		return end, end, nil
	}
	if start, err = file.Seek(from, unix.SEEK_DATA); err == nil {
		stop, err = file.Seek(start, unix.SEEK_HOLE)
	}
	if errors.Is(err, unix.ENXIO) {
		return end, end, nil
	} else if errors.Is(err, unix.EINVAL) { // a device shows no holes
		return min(from, end), end, nil
	}
	return min(start, end), min(stop, end), err
}

func nextDataInEither(a, b *os.File, from, end int64) (start, stop int64, err error) {
	aStart, aStop, aErr := nextData(a, from, end)
	bStart, bStop, bErr := nextData(b, from, end)
	if aStart < bStart {
		return aStart, aStop, errors.Join(aErr, bErr)
	}
	return bStart, bStop, errors.Join(aErr, bErr)
}

// SkipHole returns the offset of the first block from offset on that may hold data, or end.
func SkipHole(file *os.File, offset, end int64) int64 {
	next, err := unix.Seek(int(file.Fd()), offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return end
	} else if err != nil { // a device shows no holes
		return offset
	}
	return min(max(offset, next-next%BlockSize), end)
}

// Punch turns an extent of a file into a hole.
func Punch(file *os.File, e Extent) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.Offset, e.Length)
}

// Erase makes a hole, or writes zeros on storage that has no holes.
func Erase(file *os.File, e Extent) error {
	err := Punch(file, e)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL) {
		_, err = file.WriteAt(make([]byte, e.Length), e.Offset)
	}
	return err
}
