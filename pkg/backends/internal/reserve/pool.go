package reserve

import (
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// CheckPool is backends.RoomChecker for a network store's pool, which is asked at most every 5 seconds.
func CheckPool(name string, free, size int64) (pause time.Duration, err error) {
	spare := free - Margin(size)
	if spare < 0 {
		err = fault.NoSpace.Errorf("the pool %s has only %d bytes free; make room there", name, free)
	}
	return min(max(Lasts(spare), 5*time.Second), 5*time.Minute), err
}
