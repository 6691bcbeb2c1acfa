package poll

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

func TestAWaitEndsSoonAfterItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, delay := range []time.Duration{5 * time.Millisecond, 330 * time.Millisecond, 20 * time.Second} {
			start := time.Now()
			err := Until(t.Context(), time.Minute, "it", func() (bool, error) { return time.Since(start) >= delay, nil })
			if took := time.Since(start); err != nil || took > delay+delay/8 {
				t.Errorf("a wait of %s took %s on the fake clock, error %v", delay, took, err)
			}
		}
	})
}

func TestASlowStepIsTriedOnceMoreAfterTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		steps := 0
		err := While(t.Context(), time.Second, fault.Busy, func() error {
			steps++
			time.Sleep(time.Minute)
			return fault.Busy.Errorf("step %d", steps)
		})
		if err == nil || err.Error() != "step 2" {
			t.Errorf("got %v", err)
		}
	})
}

func TestAWaitEndsWithItsContextOrAFailure(t *testing.T) {
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Until(gone, time.Hour, "it", func() (bool, error) { return false, nil }); !errors.Is(err, fault.Unavailable) {
		t.Errorf("without a caller: got %v", err)
	}
	if err := Until(t.Context(), time.Hour, "it", func() (bool, error) { return false, fault.Denied }); !errors.Is(err, fault.Denied) {
		t.Errorf("after a failure: got %v", err)
	}
}
