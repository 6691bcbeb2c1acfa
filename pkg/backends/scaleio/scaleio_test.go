package scaleio

import (
	"errors"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/internal/rest"
	"github.com/hawser-csi/hawser/test/property"
)

func TestNamesFitAndNeverMix(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		s := &store{
			env: backends.Env{Cluster: rapid.String().Draw(t, "cluster"), Store: rapid.String().Draw(t, "store")},
		}
		name := rapid.String().Draw(t, "name")
		volume, snapshot, group := s.VolumeHandle(name), s.SnapshotHandle(name), s.GroupHandle(name)
		member := group + "-fff"
		for _, handle := range []string{volume, snapshot, member} {
			if !anyName.MatchString(handle) || snapshotName.MatchString(handle) == (handle == volume) {
				t.Fatalf("%q does not fit the array, or is taken for another kind", handle)
			}
		}
		if groupOf(member) != group || groupOf(snapshot) != "" || volume == s.VolumeHandle(name+"x") {
			t.Fatalf("names %q, %q and %q are confused", volume, snapshot, member)
		}
	})
}

// Volumes are found by these names, so they can never change.
func TestNamesAreStable(t *testing.T) {
	s := &store{env: backends.Env{Cluster: "prod", Store: "flex"}}
	got := strings.Join([]string{s.VolumeHandle("a"), s.SnapshotHandle("a"), s.GroupHandle("a")}, " ")
	const want = "hvsz55-hsv5u55qoj4ayzphpuzr4lrr hssz55-hsv5u55qoj4ayzphpuzr4lrr hgsz55hsv5u55qoj4ayzphpuzr4"
	if got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		status  int
		body    string
		kind    fault.Kind
		unknown bool
	}{
		{500, `{"message":"Could not find the volume","errorCode":79}`, fault.NotFound, true},
		{500, `{"message":"Not found","errorCode":3}`, "", true},
		{500, `{"message":"Volume not found: x","errorCode":0}`, fault.Unavailable, true},
		{
			500, `{"message":"Error with details","errorCode":0,"details":[{"error":"VOL_MAPPED","rc":104}]}`,
			fault.InUse, false,
		},
		{500, `{"message":"Could not find Storage Pool","errorCode":171}`, fault.Precondition, false},
		{500, `{"message":"A timeout occurred","errorCode":68}`, fault.Unavailable, false},
		{400, `{"message":"Bad Request","errorCode":0}`, fault.Invalid, false},
		{404, `{"message":"Not found","errorCode":3}`, fault.Precondition, false},
		{500, `<html>`, fault.Unavailable, false},
		{401, `{"message":"Unauthorized","errorCode":0}`, fault.Denied, false},
	} {
		err := readRefusal(rest.Reply{Status: c.status, Body: []byte(c.body)})
		if kind, _ := errors.AsType[fault.Kind](err); err == nil || kind != c.kind || unknownName(err) != c.unknown {
			t.Errorf("%d %s: got %v of kind %q, unknown name %v", c.status, c.body, err, kind, unknownName(err))
		}
	}
}
