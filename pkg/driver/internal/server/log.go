package server

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

// context returns ctx for the call's work. Its logger hides the call's secrets, and cuts what is too long.
func (c *call) context(ctx context.Context) context.Context {
	return klog.NewContext(context.WithValue(ctx, callKey{}, c), logr.New(redactingSink{call: c}))
}

// redactingSink redacts as it writes a line, since the call may learn a secret after it was given to WithValues.
type redactingSink struct {
	call   *call
	values []any
	depth  int
}

// ownFrames are a sink's method and logr's, which lie between klog and the code that logs.
const ownFrames = 2

func (redactingSink) Init(logr.RuntimeInfo) {}

func (redactingSink) Enabled(level int) bool { return klog.V(klog.Level(level)).Enabled() }

func (s redactingSink) Info(_ int, message string, keysAndValues ...any) {
	klog.InfoSDepth(ownFrames+s.depth, s.call.secrets.redact(message), s.redact(keysAndValues)...)
}

func (s redactingSink) Error(err error, message string, keysAndValues ...any) {
	if err != nil {
		err = errors.New(s.call.secrets.redact(err.Error()))
	}
	klog.ErrorSDepth(ownFrames+s.depth, err, s.call.secrets.redact(message), s.redact(keysAndValues)...)
}

func (s redactingSink) WithValues(keysAndValues ...any) logr.LogSink {
	s.values = slices.Concat(s.values, keysAndValues)
	return s
}

func (s redactingSink) WithName(name string) logr.LogSink { return s.WithValues("logger", name) }

func (s redactingSink) WithCallDepth(depth int) logr.LogSink {
	s.depth += depth
	return s
}

// redact prints each value itself, since klog would print whatever a map or a struct holds.
func (s redactingSink) redact(keysAndValues []any) []any {
	all := slices.Concat(s.values, keysAndValues)
	for i, value := range all {
		if data, ok := value.([]byte); ok {
			value = string(data)
		}
		all[i] = s.call.secrets.redact(fmt.Sprintf("%+v", value))
	}
	return append(all, "method", s.call.method, "store", s.call.storeLabel(), "about", s.call.subject)
}
