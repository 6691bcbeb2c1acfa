package yamldoc

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func parse(input string) (values []any, err error) {
	text, err := Read(strings.NewReader(input), 1)
	if err != nil {
		return nil, err
	}
	for root, err := range text.Documents() {
		if err != nil {
			return nil, err
		}
		values = append(values, plain(root))
	}
	return values, nil
}

func plain(node *yaml.Node) any {
	if node.Kind != yaml.MappingNode {
		return node.Value
	}
	pairs := map[string]any{}
	for key, value := range Pairs(node) {
		pairs[key] = plain(value)
	}
	return pairs
}

func TestAliasesAndMergesMeanWhatTheLibrarySays(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		text := "m0: &m0 {a: first}\n"
		for i := 1; i < rapid.IntRange(2, 6).Draw(t, "mappings"); i++ {
			alias := rapid.Map(rapid.IntRange(0, i-1), func(n int) string { return fmt.Sprint("*m", n) })
			pairs := []string{"<<: [" + strings.Join(rapid.SliceOfN(alias, 0, 3).Draw(t, "merged"), ", ") + "]"}
			for _, key := range rapid.SliceOfDistinct(rapid.StringMatching(`[a-c]`), rapid.ID).Draw(t, "keys") {
				pairs = append(pairs, key+": "+rapid.OneOf(alias, rapid.Just(fmt.Sprint("v", i))).Draw(t, "value"))
			}
			text += fmt.Sprintf("m%d: &m%[1]d {%s}\n", i, strings.Join(rapid.Permutation(pairs).Draw(t, "order"), ", "))
		}
		var want any
		if err := yaml.Unmarshal([]byte(text), &want); err != nil {
			t.Fatal(err)
		}
		if got, err := parse(text); err != nil || !reflect.DeepEqual(got, []any{want}) {
			t.Fatalf("%s gave %v, %v", text, got, err)
		}
	})
}

func TestEveryJSONEscapeIsRead(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		want := rapid.StringMatching(`[ -~\t\n/\\é😀]{0,12}`).Draw(t, "text")
		usual, _ := json.Marshal(want)
		var units strings.Builder
		for _, unit := range utf16.Encode([]rune(want)) {
			fmt.Fprintf(&units, `\u%04X`, unit)
		}
		text := fmt.Sprintf(`{"k": %s}{"k":"%s"}`, strings.ReplaceAll(string(usual), "/", `\/`), &units)
		one := map[string]any{"k": want}
		if got, err := parse(text); err != nil || !reflect.DeepEqual(got, []any{one, one}) {
			t.Fatalf("%s gave %v, %v", text, got, err)
		}
	})
}

func TestMistakesNameTheirLineAndCure(t *testing.T) {
	for text, want := range map[string]string{
		"a: 1\nb: 2\na: 3":                    `line 3: the key "a" is already defined at line 1`,
		"\n\n{}\n\n{\"a\": 1,\n\"a\": 2}":     "line 6: the key",
		"a: &x\n  b: *x":                      "line 2: the alias *x is inside its own anchor",
		"a: {{ name }}":                       "template",
		"```yaml\na: b\n```":                  "line 1 is a Markdown fence",
		"{\n // mine\n \"a\": 1}":             "line 2 is a comment",
		"a:\u00a0b\nc: d":                     "line 1 has a no-break space",
		"a:\n\u00a0\u00a0b: c":                "line 2 is indented with no-break spaces",
		"a: {<<: b}":                          `"<<" takes`,
		"a: caf\xe9":                          "save the file as UTF-8",
		"a\x00:\x00":                          "save the file as UTF-8",
		"a:\n\tb: c":                          "indent with spaces",
		"{\"a\": \"b\",\n\"c\": \"d\" \"e\"}": "line 2: invalid character",

		strings.Repeat("#", 1<<20+1):        "limit of 1 MiB",
		"[" + strings.Repeat("a,", 125_000): "125000 lines, list items and brackets",

		"- &a " + strings.Repeat("a", 1<<10) +
			strings.Repeat("\n- *a", 1<<10): "aliases add more than the limit of 1 MiB",
	} {
		if _, err := parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}
