package flight

import (
	"context"
	"sync/atomic"
	"testing"
)

func TestCallersShareOneBlockedCall(t *testing.T) {
	var group Group[int32]
	var started atomic.Int32
	release := make(chan struct{})
	blocked := func() int32 { <-release; return started.Add(1) }
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	first := group.join("dead", blocked)
	for range 100 {
		if _, err := group.Do(gone, "dead", blocked); err == nil || group.join("dead", blocked) != first {
			t.Fatal("a caller did not join the blocked call")
		}
	}
	if got, _ := group.Do(t.Context(), "other", func() int32 { return 7 }); got != 7 {
		t.Fatalf("another key got %d", got)
	}
	group.Forget("dead")
	if got, _ := group.Do(t.Context(), "dead", func() int32 { return 8 }); got != 8 {
		t.Fatalf("a forgotten key got %d", got)
	}
	close(release)
	<-first.done
	if started.Load() != 1 || group.Running("dead") {
		t.Fatalf("%d calls ran", started.Load())
	}
}
