package restore

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/recovery"
)

var (
	agoPattern   = regexp.MustCompile(`^-?(?:([0-9]{1,4})d)?([0-9][0-9.hms]*)?(?:ago)?$`)
	unitInWords  = regexp.MustCompile(`(d)ays?|(h)(?:ou)?rs?|(m)in(?:ute)?s?|(s)ec(?:ond)?s?|\s`)
	clockPattern = regexp.MustCompile(`^(?i)([0-9]{4}-[0-9]{2}-[0-9]{2}|today|yesterday)?[t ]*` +
		`([0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)? *([+-][0-9:]+|[a-z][a-z0-9/_+-]*)?$`)
)

// parseTime reads the value of --at. A time without a zone is in the zone of now, and the result is in the zone meant.
func parseTime(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	at, ok := parseAgo(text, now)
	if !ok {
		at, ok = parseClock(text, now)
		if other := twinOf(at); ok && !other.IsZero() {
			return at, fmt.Errorf("--at %.60q came twice, since the clocks went back; give %s or %s",
				text, at.Format(time.RFC3339), other.Format(time.RFC3339))
		}
	}
	if !ok {
		return at, fmt.Errorf(`--at %.60q is not a time such as 14:05, "yesterday 23:00", "2027-01-02 14:05 UTC", `+
			`"2027-01-02 14:05 Europe/Berlin", 2027-01-02T14:05:00+01:00 or "90m ago"`, text)
	} else if at.After(now.Add(recovery.ClockSlack)) {
		return at, fmt.Errorf("--at %s is in the future; check the date and the zone, since it is now %s",
			inBothZones(at), recovery.Stamp(now))
	}
	return at, nil
}

// twinOf returns the other time at which the clocks of a zone showed the same, or the zero time.
func twinOf(t time.Time) time.Time {
	_, offset := t.Zone()
	for _, days := range []int{-1, 1} {
		_, then := t.AddDate(0, 0, days).Zone()
		twin := t.Add(time.Duration(offset-then) * time.Second)
		if then != offset && twin.Format(time.DateTime) == t.Format(time.DateTime) {
			return twin
		}
	}
	return time.Time{}
}

func parseAgo(text string, now time.Time) (time.Time, bool) {
	parts := agoPattern.FindStringSubmatch(unitInWords.ReplaceAllString(strings.ToLower(text), "$1$2$3$4"))
	if parts == nil || parts[1]+parts[2] == "" {
		return now, false
	}
	days, _ := strconv.Atoi(parts[1])
	now = now.Add(-time.Duration(days) * 24 * time.Hour)
	if parts[2] == "" {
		return now, true
	}
	rest, err := time.ParseDuration(parts[2])
	return now.Add(-rest), err == nil
}

// parseClock takes a day alone to mean its start, and a time alone to mean the last time that the clock showed it.
func parseClock(text string, now time.Time) (time.Time, bool) {
	parts := clockPattern.FindStringSubmatch(text)
	if parts == nil || parts[1]+parts[2] == "" {
		return now, false
	}
	day, clock := strings.ToLower(parts[1]), parts[2]
	zone, ok := parseZone(parts[3], now.Location())
	if !ok {
		return now, false
	}
	date := now.In(zone)
	if day == "yesterday" {
		date = date.AddDate(0, 0, -1)
	} else if day != "" && day != "today" {
		var err error
		if date, err = time.Parse(time.DateOnly, day); err != nil {
			return now, false
		}
	}
	if clock == "" {
		clock = "0:00"
	}
	if strings.Count(clock, ":") == 1 {
		clock += ":00"
	}
	shown, err := time.Parse(time.TimeOnly, clock)
	on := func(date time.Time) time.Time {
		return time.Date(date.Year(), date.Month(), date.Day(), shown.Hour(), shown.Minute(), shown.Second(), 0, zone)
	}
	if day == "" && on(date).After(now.Add(recovery.ClockSlack)) {
		date = date.AddDate(0, 0, -1)
	}
	at := on(date)
	if at.Hour() != shown.Hour() || at.Minute() != shown.Minute() { // the clocks skipped it, so take their jump
		start, end := at.ZoneBounds()
		if at = start; end.Sub(on(date)).Abs() < on(date).Sub(start) {
			at = end
		}
	}
	return at, err == nil
}

// parseZone refuses abbreviations such as CST and CET, which mean several zones or disregard summer time.
func parseZone(text string, local *time.Location) (*time.Location, bool) {
	switch strings.ToUpper(text) {
	case "":
		return local, true
	case "Z", "UTC", "GMT":
		return time.UTC, true
	}
	for _, layout := range []string{"-07:00", "-0700", "-07"} {
		if parsed, err := time.Parse(layout, text); err == nil {
			_, offset := parsed.Zone()
			return time.FixedZone("", offset), true
		}
	}
	zone, err := time.LoadLocation(text)
	return zone, err == nil && strings.Contains(text, "/")
}

// inBothZones shows a time as it was meant, and as lists show it.
func inBothZones(t time.Time) string {
	return t.Format("2006-01-02 15:04:05 MST") + " (" + recovery.Stamp(t) + ")"
}
