package tree

import (
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// garbageRoom is how much garbage may gather between collections while a pipeline has workers. An idle server keeps
// its small heap tight, and at that setting a copy of small files would spend a fifth of its time on collections.
const garbageRoom = 16 << 20

var collector struct {
	sync.Mutex
	// users counts the pipelines that have workers, and usual is the setting from before the first of them.
	users, usual int
}

// allowGarbage lasts until the function that it returns is called.
func allowGarbage() (end func()) {
	collector.Lock()
	defer collector.Unlock()
	if collector.users++; collector.users == 1 {
		now := []metrics.Sample{{Name: "/gc/gogc:percent"}, {Name: "/gc/heap/live:bytes"}}
		metrics.Read(now)
		collector.usual = int(now[0].Value.Uint64())
		// The limit is for a heap that then grows with the work.
		const most = 100
		if wanted := min(most, int(100*garbageRoom/(1+now[1].Value.Uint64()))); collector.usual >= 0 {
			debug.SetGCPercent(max(wanted, collector.usual))
		}
	}
	return func() {
		collector.Lock()
		defer collector.Unlock()
		if collector.users--; collector.users == 0 {
			debug.SetGCPercent(collector.usual)
		}
	}
}
