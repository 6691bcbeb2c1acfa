package csiid

import (
	"strings"
	"testing"
)

func TestTheLongestStandbyIDCanNameItsKeeper(t *testing.T) {
	handle := "vol-" + strings.Repeat("a", 24) + NodeSuffix(strings.Repeat("n", 253))
	wide := Standby.Encode(strings.Repeat("s", 32), handle)
	id := OnKeeper(wide, "a")
	if _, got, _ := Standby.Parse(id); got != handle || AnyKeeper(id) != wide || OnKeeper(id, "a") != id ||
		OnKeeper(id, "b") == id {
		t.Errorf("%s has the handle %q", id, got)
	}
	if existing := "r1:disk:data@1234567"; AnyKeeper(existing) != existing || OnKeeper(existing, "a") != existing {
		t.Error("the name of an existing volume was taken to name a keeper")
	}
}
