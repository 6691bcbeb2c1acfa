package flocker

import (
	"errors"
	"regexp"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/internal/rest"
	"github.com/hawser-csi/hawser/test/property"
)

func TestFreeID(t *testing.T) {
	version4 := regexp.MustCompile(`^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`)
	property.Check(t, func(t *rapid.T) {
		handle := rapid.String().Draw(t, "handle")
		var tombstones []dataset
		for range rapid.IntRange(1, 5).Draw(t, "lives") {
			id := freeID(tombstones, handle)
			used := slices.ContainsFunc(tombstones, func(d dataset) bool { return d.ID == id })
			if used || !version4.MatchString(id) || id != freeID(append(tombstones, dataset{ID: "unrelated"}), handle) {
				t.Fatalf("%s is used, malformed or unstable", id)
			}
			tombstones = append(tombstones, dataset{ID: id, Deleted: true})
		}
	})
}

func TestOnlyFlockerSaysNotFound(t *testing.T) {
	for body, missing := range map[string]bool{
		`{"description":"Dataset not found."}`: true, "<html>No Such Resource</html>": false, `{}`: false,
	} {
		if err := refusal(rest.Reply{Status: 404, Body: []byte(body)}); errors.Is(err, fault.NotFound) != missing {
			t.Errorf("%s: got %v", body, err)
		}
	}
}
