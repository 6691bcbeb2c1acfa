package standby

import (
	"testing"
	"time"
)

func TestIdleSetsAskTogetherAndNeverLate(t *testing.T) {
	const every = 10 * time.Second
	wakings := map[time.Time]bool{}
	for began := firstTick; began.Sub(firstTick) < every; began = began.Add(every / 100) {
		next := nextPass(began, every, true)
		if wait := next.Sub(began); wait > every || wait < every/2 {
			t.Errorf("an idle set waits for %v", wait)
		}
		if wait := nextPass(began, every, false).Sub(began); wait != every {
			t.Errorf("a busy set waits for %v", wait)
		}
		wakings[next] = true
	}
	if len(wakings) > 4 {
		t.Errorf("a hundred idle sets wake the node %d times in an interval", len(wakings))
	}
}
