package relay

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// attempt is one try at a copy, with one node and one scratch volume.
type attempt struct {
	store   *Store
	ctx     context.Context
	node    Node
	scratch backends.Ref

	session session
	hangUp  context.CancelFunc
	tags    map[string]string
	// begun means that the copy has used something that can be used only once.
	begun bool
}

func (s *Store) newAttempt(ctx context.Context, node Node, secrets backends.Secrets) *attempt {
	handle := s.ScratchPrefix() + strings.ToLower(rand.Text()[:backends.ScratchSuffixLength])
	return &attempt{store: s, ctx: ctx, node: node, scratch: backends.Ref{Handle: handle, Secrets: secrets}}
}

// blame marks an error as the node's.
func blame(err error) error {
	if err == nil {
		return nil
	}
	return nodeFailure{err}
}

// run has the node claim the scratch volume before it exists, so that another controller's sweep never takes it.
func (a *attempt) run(work func(*attempt) error) error {
	s := a.store
	s.mark(s.inUse, a.scratch.Handle, true)
	defer s.mark(s.inUse, a.scratch.Handle, false)
	ctx, hangUp := context.WithCancel(a.ctx)
	defer hangUp()
	conn, err := a.node.Dial(ctx)
	if err != nil {
		return blame(err)
	}
	defer conn.Close()
	a.session, a.hangUp = newSession(conn), hangUp
	claimed, err := a.session.ask(claim{Store: s.store.Name, Handle: a.scratch.Handle})
	if err != nil {
		return blame(err)
	}
	a.tags = claimed.Tags
	err = work(a)
	hangUp()
	ctx = context.WithoutCancel(ctx)
	_ = s.release(ctx, a.node, a.scratch.Handle) // a node that has not let go is cut off
	if failure := s.remove(ctx, a.scratch); failure != nil {
		klog.FromContext(ctx).Error(failure, "Could not remove a scratch volume yet", "volume", a.scratch.Handle)
		s.sweepLater()
	} else if err != nil { // a Create that timed out may yet take effect
		s.sweepLater()
	}
	return err
}

// open makes the scratch volume, and has the node open it. It returns the size of the device's sectors.
func (a *attempt) open(create backends.CreateRequest, write bool) (uint32, error) {
	create.Ref, create.Name = a.scratch, a.scratch.Handle
	volume, err := a.store.ScratchKeeper.Create(a.ctx, create)
	if err != nil {
		return 0, err
	}
	o := order{Size: create.Size, Write: write, Zeroed: volume.Zeroed, Formatted: !create.Access.Block}
	if write {
		o.Size = volume.Size
	}
	if attacher, ok := a.store.store.Adapter.(backends.Attacher); ok {
		o.Attachment, err = attacher.Attach(a.ctx, backends.AttachRequest{
			Ref: a.scratch, Node: backends.Node{Name: a.node.Name, Tags: a.tags},
			Access: o.access(), Params: params.New(nil),
		})
		if err != nil {
			return 0, blame(err)
		}
	}
	opened, err := a.session.ask(o)
	return opened.SectorSize, blame(err)
}

func (o order) access() backends.Access { return backends.Access{Block: true, ReadOnly: !o.Write} }

// read passes on what the node sends.
func (a *attempt) read(req backends.ExportRequest) error {
	from, err := transfer.NewReader(a.session.Reader)
	if err != nil {
		return blame(err)
	}
	a.begun = true
	to, err := req.Begin(backends.Shape{SectorSize: from.SectorSize, Head: from.Head})
	if err != nil {
		return err
	}
	var receiverErr error
	err = from.Blocks(changes.Sink(func(offset int64, data []byte) error {
		_, receiverErr = to.WriteAt(data, offset)
		return receiverErr
	}))
	if receiverErr != nil {
		return receiverErr
	} else if err == nil {
		_, err = a.session.awaitReply()
	}
	return blame(err)
}

// write returns once the node has made the contents durable, and has disconnected.
func (a *attempt) write(contents *backends.Contents, sectorSize uint32) error {
	a.begun = true
	outcome := make(chan error, 1)
	go func() {
		_, err := a.session.awaitReply()
		if err != nil { // the node reads no more
			a.hangUp()
		}
		outcome <- err
	}()
	var sendErr, sourceErr error
	err := transfer.Write(a.session, func(to *transfer.Writer) error {
		if sendErr = to.Begin(transfer.Header{Size: contents.Size}); sendErr != nil {
			return sendErr
		}
		sourceErr = contents.CopyToDevice(changes.Sink(func(offset int64, data []byte) error {
			_, sendErr = to.WriteAt(data, offset)
			return sendErr
		}), sectorSize)
		return sourceErr
	})
	if err != nil {
		a.hangUp()
	}
	if nodeErr := <-outcome; sendErr != nil || sourceErr == nil {
		return blame(errors.Join(nodeErr, err))
	}
	return sourceErr
}

// promote follows a write.
func (a *attempt) promote(req backends.CreateRequest) error {
	err := a.store.detach(a.ctx, a.scratch)
	if err == nil {
		err = a.store.Promote(a.ctx, a.scratch.Handle, req)
	}
	if errors.Is(err, fault.NotFound) { // which would pass for a missing source
		return fault.Unavailable.Errorf("the scratch volume has gone: %w", err)
	}
	return err
}
