// Package keys finds the passphrases of encrypted volumes, and talks to key services. Adapters get no keys.
package keys

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
)

// Source returns a volume's passphrases. The node asks it only for a volume that is encrypted.
type Source func(context.Context) (Passphrases, error)

// Passphrases are those that may open a volume.
type Passphrases struct {
	// Current is the passphrase that a new volume gets. If there is none, Missing says why.
	Current string
	Missing error
	// Former are tried on a volume that Current does not open.
	Former []string
	// Previous are tried too, and a volume is moved from them to Current.
	Previous []string
	// Stored means that Current is from the store's secretDir, and so can be read again with no request.
	Stored bool
}

const (
	passphraseKey = secretdir.PassphraseKey
	previousKey   = secretdir.PreviousKey
	// maxPrevious bounds a stage's time, since each costs a key derivation.
	maxPrevious = 32
)

// IsPassphrase reports whether a Secret's key holds passphrases, however it is capitalised or divided.
func IsPassphrase(key string) bool { return spells(key, passphraseKey) || spells(key, previousKey) }

func spells(key, name string) bool { return secretdir.Letters(key) == secretdir.Letters(name) }

// FromSecrets prefers the request's Secret to the store's. If the adapter takes no credentials,
// every key of the request's must have been meant for the passphrase.
func FromSecrets(request, store map[string]string, takesCredentials bool) Passphrases {
	found := currentFrom(request, store, takesCredentials)
	found.Previous = secretdir.Previous(request)
	if found.Stored {
		found.Previous = secretdir.Previous(store)
	}
	found.Previous = slices.DeleteFunc(found.Previous, func(old string) bool { return old == found.Current })
	return found
}

// Check refuses more previous passphrases than a stage will try.
func (p Passphrases) Check() error {
	if len(p.Previous) > maxPrevious+1 { // with the whole text
		return fault.Invalid.Errorf("%s has more than the limit of %d lines", previousKey, maxPrevious)
	}
	return nil
}

func currentFrom(request, store map[string]string, takesCredentials bool) Passphrases {
	stored, _ := secretdir.Value(store, passphraseKey)
	// Release 0.1.0 used the store's passphrase whenever the request had no key of the exact name.
	var former []string
	if _, exact := request[passphraseKey]; !exact && stored != "" {
		former = []string{stored}
	}
	if given, ok := secretdir.Value(request, passphraseKey); ok && given != "" {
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
	return Passphrases{Current: stored, Stored: true}
}

func resemblesPassphrase(key string) bool {
	return slices.ContainsFunc([]string{"phr", "passph", "luks", "crypt"}, func(part string) bool {
		return strings.Contains(secretdir.Letters(key), part)
	})
}
