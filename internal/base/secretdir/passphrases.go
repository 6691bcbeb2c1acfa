package secretdir

import (
	"maps"
	"slices"
	"strings"
	"unicode"
)

// The keys under which the Secret of a volume or of a backup target holds passphrases.
const (
	PassphraseKey = "passphrase"
	PreviousKey   = "previousPassphrase"
)

// Letters returns a key without its case, digits and punctuation.
func Letters(key string) string {
	return strings.ToLower(strings.Join(strings.FieldsFunc(key, func(r rune) bool { return !unicode.IsLetter(r) }), ""))
}

// Value returns the value of a key, however it is capitalised or divided. The exact spelling comes first.
func Value(secret map[string]string, name string) (string, bool) {
	for _, key := range append([]string{name}, slices.Sorted(maps.Keys(secret))...) {
		if value, ok := secret[key]; ok && Letters(key) == Letters(name) {
			return value, true
		}
	}
	return "", false
}

// Previous reads one passphrase from each line of PreviousKey. The whole text comes last, for a passphrase of
// several lines.
func Previous(secret map[string]string) (previous []string) {
	text, _ := Value(secret, PreviousKey)
	for line := range strings.Lines(text) {
		if line = Trim(line); line != "" {
			previous = append(previous, line)
		}
	}
	if strings.Contains(text, "\n") {
		previous = append(previous, text)
	}
	return previous
}
