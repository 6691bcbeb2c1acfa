package server

import (
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/test/property"
)

var kinds = []idKind{volumeID, snapshotID, groupID}

func TestIDsRoundTripAndKeepTheirKind(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom(kinds).Draw(t, "kind")
		store, handle := rapid.StringMatching(`[a-z0-9]{1,32}`).Draw(t, "store"), rapid.StringMatching(`[ -~]{1,92}`).Draw(t, "handle")
		for _, reader := range kinds {
			gotStore, gotHandle, ok := reader.parse(kind.encode(store, handle))
			if ok != (reader == kind) || ok && (gotStore != store || gotHandle != handle) {
				t.Fatalf("%s read %q, %q, %v", reader, gotStore, gotHandle, ok)
			}
		}
	})
}

func TestNodeIDsRoundTrip(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		node := backends.Node{
			Name: rapid.StringMatching(`[a-z0-9][a-z0-9.-]{0,62}`).Draw(t, "name"),
			Tags: rapid.MapOfN(rapid.StringMatching(`[a-z]{1,4}`), rapid.StringMatching(`[A-Za-z0-9:.=-]{1,50}`), 0, 3).Draw(t, "tags"),
		}
		id, encodeErr := encodeNodeID(node)
		if got, err := parseNodeID(id); errors.Join(encodeErr, err) != nil || got.Name != node.Name || !maps.Equal(got.Tags, node.Tags) {
			t.Fatalf("%q gave %v: %v, %v", id, got, encodeErr, err)
		}
	})
}

// Clusters keep these ids for as long as their volumes live.
func TestStoredIDFormats(t *testing.T) {
	id, _ := encodeNodeID(backends.Node{Name: "n1", Tags: map[string]string{"sdc": "AB", "iqn": "iqn.2000-01.x:n1"}})
	got := []string{id, volumeID.encode("a", "h"), snapshotID.encode("a", "h"), groupID.encode("a", "h"), backends.Env{Cluster: "prod"}.Digest("pvc-1")}
	if want := []string{"v1:n1,iqn=iqn.2000-01.x:n1,sdc=AB", "v1:a:h", "s1:a:h", "g1:a:h", "5v3q4alv32d5oinkm6rjnxye"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func FuzzIDs(f *testing.F) {
	for _, id := range []string{"v1:disk:vol-a", "v1:n1,iqn=x", "v1::", "v1:n,a=1,a=2", "fake-vol-id", "v1:a:" + strings.Repeat("b", 200)} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		if store, handle, ok := volumeID.parse(id); ok && (volumeID.encode(store, handle) != id || len(id) > maxIDBytes) {
			t.Fatalf("%q was read as %q and %q", id, store, handle)
		}
		if node, err := parseNodeID(id); err == nil {
			if again, err := encodeNodeID(node); err != nil || len(again) != len(id) {
				t.Fatalf("%q became %q, %v", id, again, err)
			}
		}
	})
}

func TestLongNodeNamesGiveDistinctLabels(t *testing.T) {
	a, b := topologyValue(strings.Repeat("n", 80)+"a"), topologyValue(strings.Repeat("n", 80)+"b")
	if a == b || len(a) > 63 {
		t.Fatalf("got %q and %q", a, b)
	}
}

func TestSizesFitTheirRange(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		bytes := rapid.OneOf(rapid.Int64Range(0, 100), rapid.Int64Range(math.MaxInt64-100, math.MaxInt64))
		r := &csi.CapacityRange{RequiredBytes: bytes.Draw(t, "required"), LimitBytes: bytes.Draw(t, "limit")}
		step, floor := rapid.Int64Range(1, 16).Draw(t, "step"), rapid.Int64Range(0, 40).Draw(t, "floor")
		fits := func(size int64) bool { return size > 0 && size >= floor && size%step == 0 && withinRange(size, r) }
		size, err := sizeFor(r, step, floor, 64)
		if err == nil && (!fits(size) || r.RequiredBytes > 0 && fits(size-step)) {
			t.Fatalf("got %d", size)
		}
		for offset := range step + 1 {
			if candidate := max(r.RequiredBytes, floor) + offset; err != nil && fits(candidate) {
				t.Fatalf("%d fits, but got %v", candidate, err)
			}
		}
	})
}

func TestPagingSkipsNothingWhileVolumesGo(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		ids := rapid.SliceOfDistinct(rapid.StringMatching(`v1:[a-c]{1,4}`), rapid.ID).Draw(t, "ids")
		request := &csi.ListVolumesRequest{MaxEntries: rapid.Int32Range(0, 4).Draw(t, "max")}
		var listed []string
		for more := true; more; more = request.StartingToken != "" {
			remaining := slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return slices.Contains(listed, id) })
			entries, next, err := page(remaining, rapid.ID, request)
			if err != nil || request.MaxEntries > 0 && len(entries) > int(request.MaxEntries) {
				t.Fatalf("got %q, %v", entries, err)
			}
			listed, request.StartingToken = append(listed, entries...), next
		}
		if !slices.Equal(listed, slices.Sorted(slices.Values(ids))) {
			t.Fatalf("listed %q", listed)
		}
	})
}

func TestSubPathVariables(t *testing.T) {
	pod := map[string]string{kubernetesKey + "pod.name": "db-0", kubernetesKey + "pod.namespace": "shop"}
	if got, err := expandSubPath("${pod.namespace}/x-${pod.name}/", pod); err != nil || got != "shop/x-db-0" {
		t.Errorf("got %q, %v", got, err)
	}
	for template, name := range map[string]string{"${pod.uid}": "a", "${pod.name": "a", "${pod.name}": "", "a/${pod.name}": "..", "b/${pod.name}": "x/y", "/a": "a"} {
		if _, err := expandSubPath(template, map[string]string{kubernetesKey + "pod.name": name}); !errors.Is(err, fault.Invalid) {
			t.Errorf("%q for the pod %q: got %v", template, name, err)
		}
	}
}
