package operation

import (
	"errors"
	"fmt"
	"slices"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

// redactingSink redacts as it writes a line, since the operation may learn a secret after it was given to WithValues.
type redactingSink struct {
	op     *Operation
	values []any
	depth  int
}

// ownFrames are a sink's method and logr's, which lie between klog and the code that logs.
const ownFrames = 2

func (redactingSink) Init(logr.RuntimeInfo) {}

func (redactingSink) Enabled(level int) bool { return klog.V(klog.Level(level)).Enabled() }

func (s redactingSink) Info(_ int, message string, keysAndValues ...any) {
	klog.InfoSDepth(ownFrames+s.depth, s.op.secrets.redact(message), s.redact(keysAndValues)...)
}

func (s redactingSink) Error(err error, message string, keysAndValues ...any) {
	if err != nil {
		err = errors.New(s.op.secrets.redact(err.Error()))
	}
	klog.ErrorSDepth(ownFrames+s.depth, err, s.op.secrets.redact(message), s.redact(keysAndValues)...)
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
		all[i] = s.op.secrets.redact(fmt.Sprintf("%+v", value))
	}
	store, subject := s.op.About()
	return append(all, "method", s.op.Name, "store", store, "about", subject)
}
