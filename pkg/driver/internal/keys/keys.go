// Package keys finds the passphrases of encrypted volumes. Adapters never see them.
package keys

import (
	"context"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// Source yields a volume's passphrases. The node asks it only for a volume that is encrypted.
type Source func(context.Context) (Passphrases, error)

// Passphrases are those that may open a volume.
type Passphrases struct {
	// Current is the one that a new volume gets. If there is none, Missing says why.
	Current string
	Missing error
	// Former are tried on a volume that Current does not open.
	Former []string
}

const passphraseKey = "passphrase"

// IsPassphrase reports whether a Secret's key holds a passphrase, however it is capitalised or divided.
func IsPassphrase(key string) bool { return letters(key) == passphraseKey }

func letters(key string) string {
	return strings.ToLower(strings.Join(strings.FieldsFunc(key, func(r rune) bool { return !unicode.IsLetter(r) }), ""))
}

// FromSecrets prefers the request's Secret to the store's. If the adapter takes no credentials,
// every key of the request's must have been meant for the passphrase.
func FromSecrets(request, store map[string]string, takesCredentials bool) Passphrases {
	stored, _ := passphraseIn(store)
	// Release 0.1.0 took the store's whenever the request had no key of the exact name.
	var former []string
	if _, exact := request[passphraseKey]; !exact && stored != "" {
		former = []string{stored}
	}
	if given, ok := passphraseIn(request); ok && given != "" {
		return Passphrases{Current: given, Former: former}
	}
	for _, key := range slices.Sorted(maps.Keys(request)) {
		if !takesCredentials || resemblesPassphrase(key) {
			return Passphrases{Former: former, Missing: fault.Denied.Errorf(
				`the volume is encrypted, and its node-stage secret has the key %q but no value for "passphrase"; `+
					"put the passphrase under that key", key)}
		}
	}
	if stored == "" {
		return Passphrases{Missing: fault.Denied.Errorf("the volume is encrypted, and " +
			`neither its node-stage secret nor the store's secretDir has the key "passphrase"`)}
	}
	return Passphrases{Current: stored}
}

func passphraseIn(secret map[string]string) (string, bool) {
	for _, key := range append([]string{passphraseKey}, slices.Sorted(maps.Keys(secret))...) {
		if value, ok := secret[key]; ok && IsPassphrase(key) {
			return value, true
		}
	}
	return "", false
}

func resemblesPassphrase(key string) bool {
	return slices.ContainsFunc([]string{"phr", "passph", "luks", "crypt"}, func(part string) bool {
		return strings.Contains(letters(key), part)
	})
}
