package standby

import (
	"testing"
	"time"
)

func TestNoClockMakesALagSeemSmaller(t *testing.T) {
	wall := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	then := moment{"first", time.Hour, wall, 0}
	for name, c := range map[string]struct {
		at      moment
		inDoubt bool
	}{
		"the wall clock has stepped back":     {moment{"first", time.Hour + time.Minute, wall.Add(-time.Hour), 0}, false},
		"the machine was paused":              {moment{"first", time.Hour, wall.Add(time.Minute), 0}, false},
		"both clocks stood still":             {moment{"first", time.Hour, wall, time.Minute}, false},
		"the node has booted":                 {moment{"second", time.Second, wall.Add(time.Minute), 0}, true},
		"the node has booted with no battery": {moment{"second", time.Minute, time.Unix(0, 0), 0}, true},
	} {
		if age, inDoubt := then.age(c.at); age != time.Minute || inDoubt != c.inDoubt {
			t.Errorf("%s: the age is %v, in doubt: %t", name, age, inDoubt)
		}
	}
}
