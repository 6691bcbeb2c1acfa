package schedule

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// choiceKey is an annotation or a label, of a claim or a namespace, in which a tenant names schedules.
	// A choice only adds to what the selectors select, and each schedule counts its own backups.
	choiceKey = "csi.hawser.io/backup-schedule"
	// noChoice lets a claim decline its namespace's choice.
	noChoice = "none"
)

// choiceOf returns the names in both the annotation and the label. A label cannot hold commas, but can hold dots.
func choiceOf(object metav1.ObjectMeta) []string {
	text := strings.ToLower(object.Annotations[choiceKey] + "," + object.Labels[choiceKey])
	return strings.FieldsFunc(text, func(r rune) bool { return r != '-' && !unicode.IsLetter(r) && !unicode.IsDigit(r) })
}

// readChoices gives each claim its own choice, or else that of its namespace.
func (v *view) readChoices() {
	byNamespace := map[string][]string{}
	for _, namespace := range v.cached.namespaces.List() {
		byNamespace[namespace.Name] = choiceOf(namespace.ObjectMeta)
	}
	for _, c := range v.claims {
		if c.chosen = choiceOf(c.ObjectMeta); len(c.chosen) == 0 {
			c.chosen = byNamespace[c.Namespace]
		}
	}
}

// reportChoice tells a claim of the names that give it no backups. One event has them all, however many there are.
func (v *view) reportChoice(c *claim) {
	if len(c.chosen) == 0 {
		return
	}
	var offered []string
	unknown := slices.DeleteFunc(slices.Clone(c.chosen), func(name string) bool { return name == noChoice })
	for _, s := range v.Schedules {
		if s.offered && s.covers(c.Namespace) {
			offered = append(offered, s.name)
		}
		if s.matches(c) {
			unknown = slices.DeleteFunc(unknown, func(name string) bool { return name == s.name })
		}
	}
	if len(unknown) > 0 {
		v.events.Warn(c.ref(), "BackupScheduleUnknown", "%s, on the claim or its namespace, names %.200s, which is not "+
			"offered here and makes no backups; the schedules on offer are: %s",
			choiceKey, strings.Join(unknown, ", "), cmp.Or(strings.Join(offered, ", "), noChoice))
	}
}
