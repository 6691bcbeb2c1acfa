package standby

import (
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// moment is a time by this node's clocks, in a form that outlasts the process.
type moment struct {
	Boot   string        `json:"boot"`
	Uptime time.Duration `json:"uptime"`
	Wall   time.Time     `json:"wall"`
	// stalled is how long the clocks had stood still since this process began, as far as its callers have shown.
	stalled time.Duration
}

// bootID is empty only where a node cannot start.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

// stalls measures this node's uptime by the controllers'. While a virtual machine is paused, both its clocks may stand
// still, and the wall clock is set right only some time after it wakes.
var stalls = struct {
	sync.Mutex
	total time.Duration
	// leads has, by boot, the most that a controller's uptime has been ahead of this node's uptime and stalls.
	leads map[string]time.Duration
}{leads: map[string]time.Duration{}}

// witness takes the time at which a controller sent a call. A call that was slow to arrive changes nothing.
func witness(sent moment) {
	uptime := now().Uptime
	stalls.Lock()
	defer stalls.Unlock()
	lead := sent.Uptime - uptime - stalls.total
	if most, known := stalls.leads[sent.Boot]; known {
		stalls.total += max(0, lead-most)
	} else {
		stalls.leads[sent.Boot] = lead
	}
}

func now() moment {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // every supported kernel has it
	stalls.Lock()
	defer stalls.Unlock()
	return moment{bootID(), time.Duration(uptime.Nano()), time.Now().Round(0).UTC(), stalls.total}
}

func (m moment) add(d time.Duration) moment {
	return moment{m.Boot, m.Uptime + d, m.Wall.Add(d), m.stalled}
}

// age takes the larger of two measures, since the wall clock may step back, and the uptime of a virtual machine may
// stand still while the machine is paused.
func (m moment) age(at moment) (age time.Duration, inDoubt bool) {
	if m.Boot != at.Boot {
		return max(at.Wall.Sub(m.Wall), at.Uptime+at.stalled), true
	}
	return max(at.Wall.Sub(m.Wall), at.Uptime-m.Uptime+at.stalled-m.stalled), false
}
