package statefile

import (
	"errors"
	"testing"
)

func TestAReaderTakesEarlierVersionsAndUnknownFields(t *testing.T) {
	type second struct{ Old, Added string }
	for text, want := range map[string]error{
		`{"version":1,"old":"x"}`: nil, `{"version":2,"old":"x","later":true}`: nil,
		`{"version":3,"old":"x"}`: ErrVersion, `{"old":"x"}`: ErrVersion,
	} {
		got := second{Added: "default"}
		if err := Decode([]byte(text), 2, &got); !errors.Is(err, want) || err == nil && got != (second{"x", "default"}) {
			t.Errorf("%s: got %+v, %v", text, got, err)
		}
	}
}
