package relay

import (
	"cmp"
	"context"
	"io"
	"net"
	"path/filepath"
	"regexp"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// hangUpLimit is how long a release waits for the end of a session, which comes over another connection.
const hangUpLimit = 2 * time.Second

// Worker is a node's part: it connects scratch volumes, and reads or writes their devices.
type Worker struct {
	catalog *catalog.Catalog
	runner  *operation.Runner
	// dir has a record of each scratch volume that may be connected.
	dir string
	// failed wakes KeepClean when a record stays.
	failed chan struct{}

	mu   sync.Mutex
	held map[string]*hold // by handle
}

// hold is the work on one scratch volume. Its ctx ends when the controller hangs up, and done is closed afterwards.
type hold struct {
	ctx  context.Context
	done chan struct{}
}

// NewWorker touches neither the host nor the network.
func NewWorker(c *catalog.Catalog, runner *operation.Runner, stateDir string) *Worker {
	return &Worker{
		catalog: c, runner: runner, dir: filepath.Join(stateDir, "scratch"),
		failed: make(chan struct{}, 1), held: map[string]*hold{},
	}
}

// Itself returns the only node of a server that has no others.
func (w *Worker) Itself(name string) Nodes {
	dial := func(ctx context.Context) (io.ReadWriteCloser, error) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		near, far := net.Pipe()
		ctx, cancel := context.WithCancel(ctx)
		context.AfterFunc(ctx, func() { _ = far.Close() })
		go func() {
			defer cancel()
			w.Serve(ctx, far)
		}()
		return near, nil
	}
	return func(context.Context) ([]Node, error) { return []Node{{Name: name, Dial: dial}}, nil }
}

var validHandle = regexp.MustCompile(`^[a-z0-9-]{1,92}$`)

// Serve answers one session. ctx must end, and conn fail, when the controller hangs up.
func (w *Worker) Serve(ctx context.Context, conn io.ReadWriter) {
	s := newSession(conn)
	var c claim
	if s.receive(&c) != nil {
		return
	}
	store := w.catalog.Named(c.Store)
	switch {
	case store == nil || !catalog.Has[backends.ScratchKeeper](store):
		_ = s.answer(fault.Precondition.Errorf("its config lacks the controller's store %q", c.Store))
	case !validHandle.MatchString(c.Handle):
		_ = s.answer(fault.Invalid.Errorf("%q is not the name of a scratch volume", c.Handle))
	case c.Release:
		_ = s.answer(w.release(ctx, c.Handle))
	default:
		w.serveCopy(ctx, s, store, c.Handle)
	}
}

func (w *Worker) serveCopy(ctx context.Context, s session, store *catalog.Store, handle string) {
	letGo, other := w.take(ctx, handle)
	if other != nil {
		_ = s.answer(errHeld)
		return
	}
	defer letGo()
	spec := operation.Spec{Name: "Relay", Limit: operation.LongLimit, Background: true, Observed: true}
	err := w.runner.Run(ctx, spec, func(ctx context.Context) error { return w.copy(ctx, s, store, handle) })
	if failure := w.disconnect(ctx, handle); failure != nil {
		klog.ErrorS(failure, "Could not disconnect a scratch volume yet")
	}
	if s.answer(err) == nil {
		_, _ = io.Copy(io.Discard, s.Reader) // until the controller hangs up
	}
}

// copy leaves its last reply to the caller. That is also the reply to whichever step failed.
func (w *Worker) copy(ctx context.Context, s session, store *catalog.Store, handle string) error {
	ref, err := store.Ref(ctx, handle, nil)
	if err != nil {
		return err
	}
	tags := map[string]string{}
	if identifier, ok := store.Adapter.(backends.Identifier); ok {
		key, value, err := identifier.Identify(ctx, ref.Secrets)
		if err != nil {
			return err
		}
		tags[key] = value
	}
	var o order
	if err := cmp.Or(s.send(reply{Tags: tags}), s.receive(&o)); err != nil {
		return err
	}
	connecting, cancel := context.WithTimeout(ctx, operation.ShortLimit)
	defer cancel()
	source, err := store.Adapter.Connect(connecting, backends.ConnectRequest{
		Ref: ref, Access: o.access(), Params: params.New(nil), Attachment: o.Attachment,
		Note: &record{Version: recordVersion, Store: store.Name, file: w.file(handle)},
	})
	if err != nil {
		return err
	}
	d, err := openDevice(ctx, source.Device, o)
	if err != nil {
		return err
	}
	defer d.close()
	if err := s.send(reply{SectorSize: d.sectorSize}); err != nil {
		return err
	} else if o.Write {
		return d.fill(s.Reader, o)
	}
	return d.send(s)
}

var errHeld = fault.Busy.Errorf("a copy is using the scratch volume")

// take returns the function that ends the hold, or else the hold that is in the way.
func (w *Worker) take(ctx context.Context, handle string) (letGo func(), other *hold) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if other := w.held[handle]; other != nil {
		return nil, other
	}
	h := &hold{ctx, make(chan struct{})}
	w.held[handle] = h
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.held, handle)
		close(h.done)
	}, nil
}

// release disconnects a scratch volume, unless a controller is still using it.
func (w *Worker) release(ctx context.Context, handle string) error {
	ended, end := context.WithCancel(ctx)
	end() // so that another release waits for this one
	for {
		letGo, other := w.take(ended, handle)
		if other == nil {
			defer letGo()
			return w.disconnect(ctx, handle)
		}
		select {
		case <-other.ctx.Done():
		case <-other.done:
		case <-time.After(hangUpLimit):
			return errHeld
		}
		select {
		case <-other.done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
