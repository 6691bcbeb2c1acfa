package relay

import (
	"bufio"
	"context"
	"encoding/json"
	"io"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// Node is a way to one node's Worker.
type Node struct {
	Name string
	// Dial opens a session, which ends with ctx, when it is closed, or when the node falls silent.
	Dial func(context.Context) (io.ReadWriteCloser, error)
}

// A session is a claim, an order, the blocks as a stream of package transfer, and then a last reply.
// The claim and the order also get a reply each. Messages are lines of JSON.
// The scratch volume counts as in use until the controller hangs up.

type claim struct {
	Store  string `json:"store"`
	Handle string `json:"handle"`
	// Release asks only that the node let go of the scratch volume. The reply is a fault.Busy if a session uses it.
	Release bool `json:"release,omitempty"`
}

type order struct {
	Attachment backends.Attachment `json:"attachment,omitempty"`
	Size       int64               `json:"size"`
	Write      bool                `json:"write,omitempty"`
	// Zeroed is that of the backends.Volume.
	Zeroed bool `json:"zeroed,omitempty"`
	// Formatted means that the store has made a filesystem, which stays if the contents are all zeros.
	Formatted bool `json:"formatted,omitempty"`
}

type reply struct {
	Failure *transfer.Failure `json:"failure,omitempty"`
	// Tags answer a claim, and SectorSize an order.
	Tags       map[string]string `json:"tags,omitempty"`
	SectorSize uint32            `json:"sectorSize,omitempty"`
}

// session is either end of one.
type session struct {
	// Reader is large enough that transfer.NewReader adds no buffer, which would swallow the next message.
	*bufio.Reader
	io.Writer
}

func newSession(conn io.ReadWriter) session { return session{bufio.NewReaderSize(conn, 64<<10), conn} }

func (s session) send(message any) error { return json.NewEncoder(s).Encode(message) }

func (s session) receive(message any) error {
	line, err := s.ReadSlice('\n')
	if err != nil {
		return fault.Unavailable.Errorf("the connection between the controller and the node ended: %w", err)
	}
	return json.Unmarshal(line, message)
}

func (s session) answer(err error) error {
	var r reply
	if err != nil {
		r.Failure = new(transfer.FailureOf(err))
	}
	return s.send(r)
}

func (s session) awaitReply() (r reply, err error) {
	if err = s.receive(&r); err == nil && r.Failure != nil {
		err = r.Failure.Err()
	}
	return r, err
}

func (s session) ask(message any) (reply, error) {
	_ = s.send(message) // the read gives the cause of a failure
	return s.awaitReply()
}
