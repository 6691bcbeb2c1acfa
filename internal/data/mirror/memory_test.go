package mirror

import (
	"fmt"
	"os"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

func bytesRead(t *testing.T) (count int64) {
	text, err := os.ReadFile("/proc/self/io")
	harness.Must(t, err)
	_, err = fmt.Sscanf(string(text), "rchar: %d", &count)
	harness.Must(t, err)
	return count
}

func TestALaterPassReadsAChangedFileOnlyInTheOldVolume(t *testing.T) {
	const size = 8 << 20
	p, options := newPair(t, ""), Options{Memory: &Memory{}}
	p.change(`head -c 8M /dev/urandom >file; cp file ../first`)
	p.pass(options)
	// The second change undoes the first, which only sums that were brought up to date can show.
	for _, change := range []string{
		`echo new | dd of=file bs=4K seek=300 conv=notrunc; dd if=/dev/zero of=file bs=4K seek=700 count=3 conv=notrunc`,
		`dd if=../first of=file conv=notrunc bs=1M`,
	} {
		p.change(change)
		before := bytesRead(t)
		if copied, read := p.pass(options), bytesRead(t)-before; copied != 4*4096 || read > size*3/2 {
			t.Errorf("the pass copied %d bytes and read %d", copied, read)
		}
		p.sh(`cmp "$1/file" "$2/file"`)
	}
	for _, change := range []string{
		`truncate -s 2500K file`, `cat ../first >file`, `echo other 1<>"$2/file"; touch file`,
	} {
		p.change(change)
		p.pass(options)
		p.sh(`cmp "$1/file" "$2/file"`)
		p.change(`:`)
	}
}
