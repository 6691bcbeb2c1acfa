package server

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"
)

const (
	// shortLimit ends a call that only talks to a store. longLimit is for those that may copy, erase or check a whole volume.
	shortLimit = 5 * time.Minute
	longLimit  = 24 * time.Hour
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
