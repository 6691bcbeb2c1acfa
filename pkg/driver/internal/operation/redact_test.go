package operation

import (
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestAKeyIsHiddenAlsoOutsideItsKeyring(t *testing.T) {
	const key = "AQBvaBFZAAAAABAA9VHgwCg3rWn8fMaX8KL01A=="
	var secrets redactor
	secrets.learn("[client.hawser]\n\tkey=" + key + "\n\tcaps mon = \"profile rbd\"")
	got := secrets.redact("client.hawser: failed to decode key '" + key + "'")
	if got != "client.hawser: failed to decode key '***'" {
		t.Error(got)
	}
}

func TestACutShowsNoPartOfASecret(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		var secrets redactor
		values := rapid.SliceOfN(rapid.StringMatching(`A[B-D]{3,300}E`), 1, 4).Draw(t, "secrets")
		secrets.learn(values...)
		var text strings.Builder
		for _, gap := range rapid.SliceOfN(rapid.IntRange(0, 100), 1, 60).Draw(t, "gaps") {
			text.WriteString(strings.Repeat("é", gap) + values[gap%len(values)])
		}
		got := secrets.redact(text.String())
		if strings.ContainsAny(got, "ABCDE") || len(got) > 2048 || !utf8.ValidString(got) {
			t.Fatalf("%d bytes: %s", len(got), got)
		}
	})
}
