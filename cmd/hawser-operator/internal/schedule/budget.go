package schedule

import (
	"cmp"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"
)

const day = 24 * time.Hour

// Budget says how often a target's data is read back, and how much of it in a day.
type Budget struct {
	within time.Duration
	// bytesPerDay is nil if there is no limit.
	bytesPerDay *int64
}

// ParseBudgets reads the key verify of each of the chart's backups, by the targets' names.
func ParseBudgets(text string) (map[string]Budget, error) {
	var named map[string]struct {
		Within      string             `json:"within"`
		BytesPerDay *resource.Quantity `json:"bytesPerDay"`
	}
	if err := yaml.UnmarshalStrict([]byte(text), &named); err != nil {
		return nil, fmt.Errorf("verify in backups takes within, such as 720h, and bytesPerDay, such as 50Gi: %w", err)
	}
	budgets := map[string]Budget{}
	for target, keys := range named {
		within, err := time.ParseDuration(cmp.Or(keys.Within, "720h"))
		if err != nil || within < day {
			return nil, fmt.Errorf("backups.%s.verify.within is %.64q; it must be a time such as 720h, of at least 24h",
				target, keys.Within)
		}
		b := Budget{within: within}
		if q := keys.BytesPerDay; q != nil {
			if b.bytesPerDay = new(q.Value()); !q.IsZero() && q.Value() < 1<<20 {
				return nil, fmt.Errorf("backups.%s.verify.bytesPerDay is %v; it must be 0, or a size of at least 1Mi",
					target, q)
			}
		}
		budgets[target] = b
	}
	return budgets, nil
}

// on is false for a target that has no budget, or one of nothing.
func (b Budget) on() bool { return b.within > 0 && (b.bytesPerDay == nil || *b.bytesPerDay > 0) }

// dueAfter leaves a fifth of the period for the reading itself, and for outages.
func (b Budget) dueAfter() time.Duration { return b.within - b.within/5 }

// turnBytes is an hour's share, or 0 if there is no limit. A restart forgets no more than the cost of one turn.
func (b Budget) turnBytes() int64 {
	if b.bytesPerDay == nil {
		return 0
	}
	return *b.bytesPerDay / 24
}

// cost is the time in which the budget pays for these bytes.
func (b Budget) cost(bytes int64) time.Duration {
	if b.bytesPerDay == nil {
		return 0
	}
	return time.Duration(min(float64(bytes)/float64(*b.bytesPerDay)*float64(day), float64(b.within)))
}

// shortfall is how many more bytes a day it would take to read this many in time.
func (b Budget) shortfall(bytes int64) float64 {
	if b.bytesPerDay == nil {
		return 0
	}
	return max(0, float64(bytes)*float64(day)/float64(b.within)-float64(*b.bytesPerDay))
}
