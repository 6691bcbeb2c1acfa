// Package poll waits for things that give no signal when they happen.
package poll

import (
	"context"
	"time"

	"github.com/hawser-csi/hawser/internal/fault"
)

// Until calls check, at once and then ever less often, until it is done or fails.
// When the limit passes or ctx ends first, it returns a fault.Unavailable that says what was awaited.
func Until(ctx context.Context, limit time.Duration, awaited string, check func() (done bool, err error)) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return fault.Unavailable.Errorf("gave up waiting for %s", awaited)
		case <-time.After(pause):
		}
	}
}
