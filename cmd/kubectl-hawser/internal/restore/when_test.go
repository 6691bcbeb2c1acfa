package restore

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/test/property"
)

var noon = time.Date(2027, 7, 2, 12, 0, 0, 0, time.FixedZone("here", -4*3600))

func TestTimesAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		"11:30":                          "2027-07-02T15:30:00Z",
		"9:05:07":                        "2027-07-02T13:05:07Z",
		"23:00":                          "2027-07-02T03:00:00Z",
		"14:00 utc":                      "2027-07-02T14:00:00Z",
		" Yesterday 11:00 ":              "2027-07-01T15:00:00Z",
		"today":                          "2027-07-02T04:00:00Z",
		"2027-06-30":                     "2027-06-30T04:00:00Z",
		"2027-06-30 14:05 Europe/Berlin": "2027-06-30T12:05:00Z",
		"2027-01-30 14:05 Europe/Berlin": "2027-01-30T13:05:00Z",
		"2027-06-30 14:05:01.52+02":      "2027-06-30T12:05:01Z",
		"2027-06-30T14:05:00-0530":       "2027-06-30T19:35:00Z",
		"90m":                            "2027-07-02T14:30:00Z",
		"-1h30m":                         "2027-07-02T14:30:00Z",
		"2 days 3 hours ago":             "2027-06-30T13:00:00Z",
		"10 min ago":                     "2027-07-02T15:50:00Z",
		"today 13:00":                    "in the future",
		"14:00 CST":                      "is not a time",
		"14:00 CET":                      "is not a time",
		"3:00 pm":                        "is not a time",
		"25:00":                          "is not a time",
		"2027-02-30":                     "is not a time",
		"02/07/2027":                     "is not a time",
		"1400":                           "is not a time",
		"2 months ago":                   "is not a time",
		"ago":                            "is not a time",
	} {
		at, err := parseTime(text, noon)
		if err == nil && recovery.Stamp(at) != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q is %s, %v; want %s", text, recovery.Stamp(at), err, want)
		}
	}
}

func TestAPrintedTimeIsReadBackAndNoTextGivesAFutureOne(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		zone := time.FixedZone("", 900*rapid.IntRange(-48, 56).Draw(t, "zone"))
		want := time.Unix(rapid.Int64Range(0, noon.Unix()).Draw(t, "time"), 0).In(zone)
		if at, err := parseTime(want.Format(time.RFC3339), noon); err != nil || !at.Equal(want) {
			t.Fatalf("%v is read as %v, %v", want, at, err)
		}
		text := rapid.StringMatching(`[0-9dhmsTZ:+. -]{0,20}`).Draw(t, "text")
		if at, err := parseTime(text, noon); err == nil && at.After(noon.Add(recovery.ClockSlack)) {
			t.Fatalf("%q is read as %v", text, at)
		}
	})
}
