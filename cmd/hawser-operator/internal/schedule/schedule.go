// Package schedule makes and prunes backups, as VolumeSnapshots, and keeps a lost node from holding them up.
//
// All state is in the API server, so a restart or a change of leader does no harm.
package schedule

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/robfig/cron/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// keys is an entry of the chart's backupSchedules.
type keys struct {
	Target      string                `json:"target"`
	Cron        string                `json:"cron"`
	TimeZone    string                `json:"timeZone"`
	Selector    *metav1.LabelSelector `json:"selector"`
	Offered     bool                  `json:"offered"`
	Namespaces  []string              `json:"namespaces"`
	Keep        int                   `json:"keep"`
	GiveUpAfter string                `json:"giveUpAfter"`
	OneInstant  *bool                 `json:"oneInstant"`
}

// Schedule says which claims are backed up, when, and how many backups each keeps.
type Schedule struct {
	name, target string
	times        *cron.SpecSchedule
	zone         *time.Location
	selector     labels.Selector
	namespaces   []string
	keep         int
	giveUpAfter  time.Duration
	// oneInstant has the claims of a pod backed up as a set.
	oneInstant bool
	// offered lets tenants choose the schedule.
	offered bool
}

// Parse reads schedules by name, in YAML.
func Parse(text []byte) ([]Schedule, error) {
	var named map[string]keys
	if err := yaml.UnmarshalStrict(text, &named); err != nil {
		return nil, fmt.Errorf("backupSchedules: %w", err)
	}
	var schedules []Schedule
	for _, name := range slices.Sorted(maps.Keys(named)) {
		s, err := named[name].parse(name)
		if err != nil {
			return nil, fmt.Errorf("backupSchedules.%.64s: %w", name, err)
		}
		schedules = append(schedules, s)
	}
	return schedules, nil
}

func (k keys) parse(name string) (s Schedule, err error) {
	s = Schedule{name: name, target: k.Target, namespaces: k.Namespaces, keep: k.Keep, offered: k.Offered}
	s.oneInstant = k.OneInstant == nil || *k.OneInstant
	switch {
	case len(validation.IsDNS1123Label(name)) > 0:
		return s, errors.New("the schedule's name must be a DNS label")
	case k.Target == "":
		return s, errors.New("target must name one of backups")
	case k.Keep < 1:
		return s, errors.New("keep must be 1 or more")
	case k.Offered && name == noChoice:
		return s, errors.New("tenants write this name to choose no schedule; give the schedule another")
	case k.Selector == nil && !k.Offered:
		return s, errors.New("the schedule needs a selector of claims, in which {} selects all, or offered: true")
	}
	if s.selector, err = metav1.LabelSelectorAsSelector(k.Selector); err != nil {
		return s, fmt.Errorf("selector: %w", err)
	}
	if s.zone, err = time.LoadLocation(k.TimeZone); err != nil {
		return s, fmt.Errorf("timeZone must be a name such as Europe/Paris: %w", err)
	}
	if s.giveUpAfter, err = time.ParseDuration(cmp.Or(k.GiveUpAfter, "24h")); err != nil ||
		s.giveUpAfter < time.Minute {
		return s, fmt.Errorf("giveUpAfter is %.64q; it must be a time such as 24h, of at least 1m", k.GiveUpAfter)
	}
	if s.times, err = parseCron(k.Cron); err != nil {
		return s, fmt.Errorf("cron is %.64q; it must be minute, hour, day, month and weekday, or such as @daily: %w",
			k.Cron, err)
	}
	return s, nil
}

// selects leaves out a claim that has no volume yet, and the plugin's temporary claims, which a backup would hold up.
func (s Schedule) selects(claim *claim) bool {
	temporary := mover.IsTemporary(claim.Name, claim.Labels[wellknown.NameLabel])
	return claim.Spec.VolumeName != "" && claim.Status.Phase != corev1.ClaimPending && !temporary && s.matches(claim)
}

func (s Schedule) matches(c *claim) bool {
	return s.covers(c.Namespace) &&
		(s.selector.Matches(labels.Set(c.Labels)) || s.offered && slices.Contains(c.chosen, s.name))
}

func (s Schedule) covers(namespace string) bool {
	return len(s.namespaces) == 0 || slices.Contains(s.namespaces, namespace)
}
