package cutover

import (
	"fmt"
	"io"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/mover"
)

const barWidth = 20

// display shows progress, without repeats. Off a terminal, a bar gets a line each time that it grows.
type display struct {
	out      io.Writer
	terminal bool
	last     string
	// open means that the cursor is after a bar.
	open bool
}

// Say reports what is happening, unless that is what it last said.
func (d *display) Say(format string, args ...any) {
	if text := bounded.Text(fmt.Sprintf(format, args...)); text != d.last {
		d.endLine()
		d.last = text
		fmt.Fprintln(d.out, text)
	}
}

func (d *display) endLine() {
	if d.open {
		fmt.Fprintln(d.out)
	}
	d.open = false
}

// Bar shows how far a pass has come.
func (d *display) Bar(label string, progress mover.Progress, total int64, done bool) {
	share := min(0.99, float64(progress.Done)/float64(max(total, 1)))
	if done {
		share = 1
	}
	bar := fmt.Sprintf("%s [%-*s]", label, barWidth, strings.Repeat("#", int(share*barWidth)))
	line := fmt.Sprintf("%s %3.0f%% of %s, %s copied", bar, share*100, bounded.Size(total),
		bounded.Size(progress.Copied))
	if d.terminal {
		fmt.Fprint(d.out, "\r", line, "\x1b[K")
	} else if bar != d.last {
		fmt.Fprintln(d.out, line)
	}
	d.last, d.open = bar, d.terminal
}
