package driver

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/fault"
)

const (
	// shortLimit ends a call that only talks to a store. longLimit is for those that may copy, erase or check a whole volume.
	shortLimit = 5 * time.Minute
	longLimit  = 24 * time.Hour
	// maxRequestBytes is far above anything that the spec's own limits allow.
	maxRequestBytes = 1 << 20
)

// call is one RPC, from its arrival until its work ends, which may be after its caller has left.
type call struct {
	method string
	// subject is the volume, snapshot or group, as the request names it.
	subject string
	began   time.Time
	store   atomic.Pointer[store]
	secrets redactor
	// keys are the locks that it holds.
	keys   []string
	cancel context.CancelFunc
}

type callKey struct{}

// callOf returns the call that ctx belongs to. Work outside any call gets a blank one.
func callOf(ctx context.Context) *call {
	if c, ok := ctx.Value(callKey{}).(*call); ok {
		return c
	}
	return &call{}
}

func (c *call) concerns(s *store) { c.store.Store(s) }

func (c *call) storeLabel() string {
	if s := c.store.Load(); s != nil {
		return s.label()
	}
	return ""
}

// changes reports whether the call alters anything, and so must not be cut short when its caller leaves.
func (c *call) changes() bool {
	return !strings.Contains(c.method, "Get") && !strings.Contains(c.method, "List") && c.method != "Probe" && c.method != "ValidateVolumeCapabilities"
}

func (c *call) limit() time.Duration {
	for _, prefix := range []string{"Create", "Delete", "NodeStage", "NodeExpand", "GetMetadata"} {
		if strings.HasPrefix(c.method, prefix) {
			return longLimit
		}
	}
	return shortLimit
}

// status turns any error into the one that the caller sees.
func (c *call) status(err error) error {
	if err == nil {
		return nil
	}
	var about []string
	if store := c.storeLabel(); store != "" {
		about = append(about, fmt.Sprintf("store %q", store))
	}
	if c.subject != "" {
		about = append(about, c.subject)
	}
	message := c.secrets.redact(err.Error())
	if len(about) > 0 {
		message = strings.Join(about, ", ") + ": " + message
	}
	return status.Error(codeOf(err), message)
}

func subjectOf(request any) string {
	noun, name := "volume", ""
	switch r := request.(type) {
	case interface{ GetVolumeId() string }:
		name = r.GetVolumeId()
	case interface{ GetSourceVolumeId() string }:
		name = r.GetSourceVolumeId()
	case interface{ GetSnapshotId() string }:
		noun, name = "snapshot", r.GetSnapshotId()
	case interface{ GetGroupSnapshotId() string }:
		noun, name = "group", r.GetGroupSnapshotId()
	case interface {
		GetName() string
		GetSourceVolumeIds() []string
	}:
		noun, name = "group", r.GetName()
	case interface{ GetName() string }:
		name = r.GetName()
	}
	if name == "" {
		return ""
	}
	return fmt.Sprintf("%s %.200q", noun, name)
}

// calls is the set of calls whose work has not ended.
type calls struct {
	mu      sync.Mutex
	running map[*call]bool
}

func (s *calls) add(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil {
		s.running = map[*call]bool{}
	}
	s.running[c] = true
}

func (s *calls) remove(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, c)
}

func (s *calls) census() (count int, oldest time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.running {
		oldest = max(oldest, time.Since(c.began))
	}
	return len(s.running), oldest
}

// awaitIdle reports whether all work ended within the limit.
func (s *calls) awaitIdle(limit time.Duration) bool {
	for deadline := time.Now().Add(limit); ; time.Sleep(10 * time.Millisecond) {
		if count, _ := s.census(); count == 0 || time.Now().After(deadline) {
			return count == 0
		}
	}
}

func (s *calls) cancelAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.running {
		c.cancel()
	}
}

// begin starts the bookkeeping of a call, and returns the context for its work.
func (d *Driver) begin(ctx context.Context, fullMethod string, request any) (context.Context, *call) {
	c := &call{method: path.Base(fullMethod), subject: subjectOf(request), began: time.Now()}
	c.secrets.learnRequest(request)
	if r, ok := request.(interface{ GetVolumeId() string }); ok { // so that even a refusal at the door names the store
		name, _, _ := volumeID.parse(r.GetVolumeId())
		c.concerns(d.storeNamed(name))
	}
	if c.changes() {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, c.cancel = context.WithTimeout(ctx, c.limit())
	d.calls.add(c)
	if klog.V(5).Enabled() {
		klog.InfoS("Request", "method", c.method, "request", loggable(request))
	}
	return klog.NewContext(context.WithValue(ctx, callKey{}, c), c.logger()), c
}

// run does a call's work, survives its panics, and ends its bookkeeping.
func (d *Driver) run(c *call, work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			klog.ErrorS(nil, "Panic", "method", c.method, "stack", string(debug.Stack()))
			err = fmt.Errorf("a bug in Hawser stopped this call; please report it with the driver's log: %v", cause)
		}
		d.locks.release(c)
		d.calls.remove(c)
		err = c.status(err)
		d.metrics.observe(c, status.Code(err))
		c.log(err)
	}()
	return work()
}

func (c *call) log(err error) {
	level := klog.Level(4)
	switch code := status.Code(err); {
	case code != codes.OK && code != codes.Aborted:
		level = 0
	case c.changes():
		level = 2
	}
	if log := klog.V(level); log.Enabled() {
		log.InfoS("Call", "method", c.method, "code", status.Code(err), "took", time.Since(c.began), "about", cmp.Or(status.Convert(err).Message(), c.subject))
	}
}

// interceptUnary answers by the caller's deadline whatever the work is doing. Work that changes something goes on, so that a retry finds it done.
func (d *Driver) interceptUnary(callerCtx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, c := d.begin(callerCtx, info.FullMethod, request)
	var response any
	done := make(chan error, 1)
	go func() {
		defer c.cancel()
		done <- d.run(c, func() (err error) {
			response, err = handler(ctx, request)
			return err
		})
	}()
	select {
	case err := <-done:
		return response, err
	case <-callerCtx.Done():
		return nil, c.status(fmt.Errorf("%s is still running: %w", c.method, callerCtx.Err()))
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return response, err
	case <-time.After(time.Second): // else it is stuck in the kernel
		return nil, c.status(fault.Unavailable.Errorf("%s has not finished after %s", c.method, time.Since(c.began).Round(time.Second)))
	}
}

func (d *Driver) interceptStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, c := d.begin(stream.Context(), info.FullMethod, nil)
	defer c.cancel()
	return d.run(c, func() error { return handler(server, callStream{stream, ctx}) })
}

type callStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s callStream) Context() context.Context { return s.ctx }
