package params

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/test/property"
)

func TestValuesAsPeopleTypeThem(t *testing.T) {
	p := New(map[string]string{
		" LAYOUT ": " Directory", "Encrypted": "True", "features": "layering, exclusive-lock,", "repl": " 3 ",
		"empty":                       "",
		"csi.storage.k8s.io/pvc/name": "data", "storage.kubernetes.io/csiProvisionerIdentity": "x",
	})
	if got := p.Enum("layout", "image", "image", "directory"); got != "directory" {
		t.Errorf("layout = %q", got)
	}
	if got := p.List("features"); !slices.Equal(got, []string{"layering", "exclusive-lock"}) {
		t.Errorf("features = %q", got)
	}
	if !p.Bool("encrypted", false) || p.Int("repl", 1, 1, 3) != 3 || p.String("empty", "fallback") != "fallback" {
		t.Error("a truth value, a number or an empty value was misread")
	}
	if err := p.Err(); err != nil {
		t.Error(err)
	}
}

func TestEveryMistakeIsNamedAtOnce(t *testing.T) {
	p := New(map[string]string{"layuot": "image", "mode": "fast", "encrypted": "maybe", "repl": "4", "pool": "other",
		"a": "1", "A": "2"})
	p.Enum("layout", "", "image")
	p.Enum("mode", "", "thin", "thick")
	p.Bool("encrypted", false)
	p.Int("repl", 1, 1, 3)
	p.Same("pool", "rbd")
	p.Required("path", "a directory")
	p.Has("a")
	err := p.Err()
	if !errors.Is(err, fault.Invalid) {
		t.Fatalf("got %v", err)
	}
	for _, want := range []string{`unknown key "layuot"`, "layout, mode", "thin, thick", "true, false", "from 1 to 3",
		`store's "rbd"`, "give a directory", "keep one"} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q is missing from: %v", want, err)
		}
	}
}

func caseAndSpacesDoNotMatter(t *rapid.T) {
	key, value := rapid.StringMatching(`[a-z][a-zA-Z_]{0,12}`).Draw(t, "key"), rapid.String().Draw(t, "value")
	space := rapid.StringMatching(`[ \t\r\n]{0,2}`)
	p := New(map[string]string{space.Draw(t, "before") + strings.ToUpper(key): value + space.Draw(t, "after")})
	if p.Err() == nil {
		t.Fatal("a key that nothing read was accepted")
	}
	if got := p.String(key, ""); got != strings.TrimSpace(value) || p.Err() != nil {
		t.Fatalf("got %q, %v", got, p.Err())
	}
	if n := p.Int(key, 5, 1, 9); n < 1 || n > 9 {
		t.Fatalf("%d is out of range", n)
	}
}

func TestCaseAndSpacesDoNotMatter(t *testing.T) { property.Check(t, caseAndSpacesDoNotMatter) }
func FuzzParams(f *testing.F)                   { f.Fuzz(rapid.MakeFuzz(caseAndSpacesDoNotMatter)) }
