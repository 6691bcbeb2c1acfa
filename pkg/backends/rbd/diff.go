package rbd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"syscall"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

var errReaderLeft = errors.New("the reader of the changes has left")

func (s *store) Changes(ctx context.Context, req backends.ChangesRequest) iter.Seq2[backends.Extent, error] {
	return func(yield func(backends.Extent, error) bool) {
		err := s.as(s.user, req.Secrets).diff(ctx, req.Base, req.Handle, func(extent backends.Extent) error {
			if !yield(extent, nil) {
				return errReaderLeft
			}
			return nil
		})
		if err != nil && !errors.Is(err, errReaderLeft) {
			yield(backends.Extent{}, err)
		}
	}
}

// change is a line of `rbd diff`.
type change struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
	// Exists is "false" for a range that was discarded.
	Exists string `json:"exists"`
}

// diff passes on the changes as it reads them, since a large image can have millions.
func (c cli) diff(ctx context.Context, base, handle string, emit func(backends.Extent) error) error {
	target, err := c.loadSnapshot(ctx, handle)
	if err != nil {
		return err
	}
	cmd := rbdCommand("diff", "--format", "json", c.snapshotSpec(target))
	if base != "" {
		cmd.Args = append(cmd.Args, "--from-snap", base)
	}
	output, input := io.Pipe()
	cmd.Output, cmd.Limit = input, bulkLimit
	c.queue = c.diffSlots

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer output.Close()
	go func() {
		_, err := c.run(ctx, cmd)
		input.CloseWithError(err)
	}()
	// The image that stands for a snapshot has its volume's striping.
	m := merger{window: target.ObjectSize * max(1, target.StripeCount), emit: emit}
	err = eachChange(output, func(ch change) error {
		if base == "" && ch.Exists == "false" {
			return nil
		}
		return m.add(ch)
	})
	switch {
	case errors.Is(err, syscall.EINVAL):
		return fault.Invalid.Errorf("the base snapshot must be the older of the two: %w", err)
	case err != nil:
		return moved(err)
	}
	return m.flush()
}

// eachChange reads a JSON array to the end of the output, where the program's failure comes, if it has one.
func eachChange(output io.Reader, visit func(change) error) error {
	decoder := json.NewDecoder(output)
	_, err := decoder.Token()
	if errors.Is(err, io.EOF) {
		return nil
	}
	for err == nil && decoder.More() {
		var ch change
		if err = decoder.Decode(&ch); err == nil {
			err = visit(ch)
		}
	}
	if err == nil {
		if _, err = decoder.Token(); errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
	}
	if err == nil {
		_, err = io.Copy(io.Discard, output)
	}
	return err
}

// merger sorts changes and joins those that touch. Ceph goes through an image in order, one set of striped objects
// at a time, so a change never begins more than a window before an earlier one.
type merger struct {
	window int64
	emit   func(backends.Extent) error
	// held are in order and do not touch.
	held []backends.Extent
	// done is one past the end of what was emitted.
	done int64
}

func end(e backends.Extent) int64 { return e.Offset + e.Length }

func (m *merger) add(ch change) error {
	if ch.Length <= 0 {
		return nil
	}
	if ch.Offset < m.done {
		return fmt.Errorf("rbd diff gave the offset %d out of order", ch.Offset)
	}
	from, to := ch.Offset, ch.Offset+ch.Length
	first, _ := slices.BinarySearchFunc(m.held, from, func(e backends.Extent, at int64) int {
		return cmp.Compare(end(e), at)
	})
	last := first
	for ; last < len(m.held) && m.held[last].Offset <= to; last++ {
		from, to = min(from, m.held[last].Offset), max(to, end(m.held[last]))
	}
	m.held = slices.Replace(m.held, first, last, backends.Extent{Offset: from, Length: to - from})
	for end(m.held[0]) < ch.Offset-m.window {
		if err := m.emitFirst(); err != nil {
			return err
		}
	}
	return nil
}

func (m *merger) emitFirst() error {
	extent := m.held[0]
	m.held, m.done = m.held[1:], end(extent)+1
	return m.emit(extent)
}

func (m *merger) flush() (err error) {
	for err == nil && len(m.held) > 0 {
		err = m.emitFirst()
	}
	return err
}
