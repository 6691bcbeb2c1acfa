package driverpod

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// Problem is something that needs an administrator.
type Problem struct {
	About   string `json:"about"`
	Reason  string `json:"reason"`
	Message string `json:"message"`
	Cure    string `json:"cure"`
}

func (p Problem) String() string {
	return fmt.Sprintf("%s: %s: %s\n  cure: %s", p.About, p.Reason, p.Message, p.Cure)
}

// The reasons that CheckChannel gives. docs/reference/problems.md explains each.
const (
	ControllerDown     = "ControllerDown"
	ControllerOutdated = "ControllerOutdated"
	CertificateMissing = "CertificateMissing"
	CertificateInvalid = "CertificateInvalid"
	LookupFailed       = "LookupFailed"
	NodeNotListed      = "NodeNotListed"
	NodeOutdated       = "NodeOutdated"
	NodeUnreachable    = "NodeUnreachable"
	NoAnswer           = "NoAnswer"
)

// Some lists the first few of some names, and counts the rest.
func Some(names []string) string {
	const shown = 3
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}

// cause identifies a Problem, however many servers it affects.
type cause struct{ about, reason string }

// finding is a Problem whose message will end with the names of what it affects, and with one example.
type finding struct {
	summary, example, cure string
	affected               []string
}

type findings map[cause]*finding

// add keeps the words of a cause's first finding, and only the names of the later ones.
func (all findings) add(about, reason string, f finding) {
	if first := all[cause{about, reason}]; first != nil {
		first.affected = append(first.affected, f.affected...)
	} else {
		all[cause{about, reason}] = &f
	}
}

func (all findings) problems() (problems []Problem) {
	byName := func(a, b cause) int { return strings.Compare(a.about+a.reason, b.about+b.reason) }
	for _, c := range slices.SortedFunc(maps.Keys(all), byName) {
		f := all[c]
		message := strings.TrimSpace(f.summary + " " + Some(f.affected))
		if f.example != "" {
			message += ": " + f.example
		}
		problems = append(problems, Problem{c.about, c.reason, bounded.Text(message), f.cure})
	}
	return problems
}
