package mirror

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

// timeResolution is how old a change must be for the next change to get another time, on a filesystem that keeps change times.
var timeResolution = 2 * time.Second

const handshakeLimit = 30 * time.Second

type sender struct {
	volume
	finish func()
}

// Send serves the volume at path until a receiver has ended its pass.
func Send(ctx context.Context, path string, listener net.Listener, config *tls.Config) error {
	source, err := openVolume(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()
	var serving sync.WaitGroup
	defer serving.Wait()
	pass, finish := context.WithCancel(ctx)
	defer finish()
	context.AfterFunc(pass, func() { _ = listener.Close() })
	s := &sender{volume: source, finish: finish}
	for {
		conn, err := listener.Accept()
		if pass.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			return err
		}
		serving.Go(func() { s.serve(pass, tls.Server(conn, config)) })
	}
}

// serve ends quietly at an error, which the receiver meets too.
func (s *sender) serve(ctx context.Context, conn *tls.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	greeting, cancel := context.WithTimeout(ctx, handshakeLimit)
	defer cancel()
	if conn.HandshakeContext(greeting) != nil {
		return
	}
	for c := newConnection(conn); ; {
		var question request
		if c.reader.Decode(&question) != nil {
			return
		}
		answer, data, err := s.answer(ctx, question, c.window)
		if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
			errors.Is(err, unix.ESTALE) {
			answer, data = reply{Gone: true}, nil
		} else if err != nil {
			answer, data = reply{Error: explainMount(err).Error()}, nil
		}
		if err = c.out.Encode(answer); err == nil && len(data) > 0 {
			_, err = conn.Write(data)
		}
		if question.Verb == end {
			s.finish()
		} else if err != nil {
			return
		}
	}
}

func (s *sender) answer(ctx context.Context, q request, window []byte) (answer reply, data []byte, err error) {
	switch q.Verb {
	case begin:
		answer, err = s.begin()
	case measure:
		summary, err := s.top.Scan(ctx, ".")
		return reply{Bytes: summary.Bytes}, nil, err
	case list:
		answer, err = s.describeDirectory(q.Path)
	case read:
		return s.read(q, window)
	}
	return answer, nil, err
}

// begin writes out dirty pages, since a store through mmap changes a file's times only if its page was clean.
func (s *sender) begin() (answer reply, err error) {
	answer.StableBefore = s.stableBefore()
	if err := s.flush(); err != nil && !errors.Is(err, unix.EROFS) {
		return answer, err
	}
	if !s.device {
		answer.Self, err = tree.StatOf(s.File)
		return answer, err
	}
	// What is cached of a device may be older than what a mounted filesystem or another node has written.
	if err := unix.Fadvise(int(s.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return answer, err
	}
	device, err := s.geometry()
	answer.Device = &device
	return answer, err
}

func (s *sender) describeDirectory(path string) (answer reply, err error) {
	dir, names, err := s.list(path)
	if err != nil {
		return answer, err
	}
	defer dir.Close()
	answer.Entries = make([]tree.Stat, 0, len(names))
	for _, name := range names {
		if stat, err := dir.Stat(name); err == nil {
			answer.Entries = append(answer.Entries, stat)
		} else if !errors.Is(err, os.ErrNotExist) {
			return answer, err
		}
	}
	if answer.Self, err = tree.StatOf(dir.File()); err == nil {
		err = answer.Self.ReadExtras(dir.File())
	}
	return answer, err
}

func (s *sender) read(q request, window []byte) (answer reply, data []byte, err error) {
	if s.device {
		return compare(s.File, q, window)
	}
	pinned, before, err := s.top.Pin(q.Path)
	if err != nil {
		return answer, nil, err
	}
	defer pinned.Close()
	if q.Offset == 0 {
		err = before.ReadExtras(pinned)
	}
	if err == nil && q.Length > 0 && before.HasData() {
		var file *os.File
		if file, err = tree.OpenPinned(pinned); err != nil {
			return answer, nil, err
		}
		defer file.Close()
		answer, data, err = compare(file, q, window)
	}
	if err == nil {
		answer.Self, err = tree.StatOf(pinned)
		answer.Self.Target, answer.Self.Xattrs = before.Target, before.Xattrs
	}
	return answer, data, err
}

// compare returns the runs that the receiver lacks, with their data packed at the start of the window.
func compare(file *os.File, q request, window []byte) (answer reply, data []byte, err error) {
	if q.Length < 0 || q.Length > windowSize {
		return answer, nil, errors.New("the receiver asked for too much at once")
	}
	window = window[:q.Length]
	if err := changes.ReadPadded(file, window, q.Offset); err != nil {
		return answer, nil, err
	}
	answer.Runs, data = changes.Mismatched(window, q.Offset, q.Sums), window[:0]
	digest := xxhash.New()
	for _, r := range answer.Runs {
		bytes := window[r.Offset-q.Offset:][:r.Length]
		_, _ = digest.Write(bytes)
		if !r.Zero {
			data = append(data, bytes...)
		}
	}
	answer.Digest, answer.Next = digest.Sum64(), changes.SkipHole(file, q.Offset+q.Length, 1<<62)
	return answer, data, nil
}
