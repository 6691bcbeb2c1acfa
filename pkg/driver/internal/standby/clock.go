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
}

// bootID is empty only where a node cannot start.
var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})

func now() moment {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // every supported kernel has it
	return moment{bootID(), time.Duration(uptime.Nano()), time.Now().Round(0).UTC()}
}

func (m moment) add(d time.Duration) moment { return moment{m.Boot, m.Uptime + d, m.Wall.Add(d)} }

// age takes the larger of two measures, since the wall clock may step back, and the uptime of a virtual machine may
// stand still while the machine is paused.
func (m moment) age(at moment) (age time.Duration, inDoubt bool) {
	if m.Boot != at.Boot {
		return max(at.Wall.Sub(m.Wall), at.Uptime), true
	}
	return max(at.Wall.Sub(m.Wall), at.Uptime-m.Uptime), false
}
