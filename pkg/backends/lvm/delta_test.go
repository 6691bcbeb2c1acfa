package lvm

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/test/property"
)

// drawDelta returns output of thin_delta, and the ranges in it by their kind.
func drawDelta(t *rapid.T) (text string, ranges map[string][]changes.Extent) {
	sectors := rapid.SampledFrom([]int64{128, 384, 2097152}).Draw(t, "sectors")
	text = fmt.Sprintf(`<superblock uuid="" time="3" transaction="7" data_block_size="%d" nr_data_blocks="0">`,
		sectors) + "\n  <diff left=\"1\" right=\"2\">\n"
	ranges = map[string][]changes.Extent{}
	var end int64
	for range rapid.IntRange(0, 40).Draw(t, "ranges") {
		kind := rapid.SampledFrom([]string{"same", "different", "left_only", "right_only"}).Draw(t, "kind")
		begin, length := end+rapid.Int64Range(0, 1000).Draw(t, "gap"), rapid.Int64Range(1, 1000).Draw(t, "length")
		text += fmt.Sprintf("    <%s begin=\"%d\" length=\"%d\"/>\n", kind, begin, length)
		end = begin + length
		ranges[kind] = append(ranges[kind], changes.Between(begin*sectors*512, end*sectors*512))
	}
	return text + "  </diff>\n</superblock>", ranges
}

func TestADeltaLosesNoChange(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		text, ranges := drawDelta(t)
		withSame, limit := rapid.Bool().Draw(t, "withSame"), rapid.IntRange(1, 50).Draw(t, "limit")
		if !withSame {
			delete(ranges, "same")
		}
		want := changes.Join(slices.Concat(slices.Collect(maps.Values(ranges))...))
		got, err := parseDelta(strings.NewReader(text), withSame, limit)
		switch {
		case err != nil:
			t.Fatal(err)
		case len(want) <= limit && !slices.Equal(got, want):
			t.Fatalf("got %v, want %v", got, want)
		case len(got) > limit || changes.Covered(got, want) != changes.Covered(got):
			t.Fatalf("%v is not at most %d extents that cover %v", got, limit, want)
		case !slices.Equal(got, changes.Join(slices.Clone(got))):
			t.Fatalf("%v is out of order", got)
		}
		cut := rapid.IntRange(0, len(text)-1).Draw(t, "cut")
		if got, err := parseDelta(strings.NewReader(text[:cut]), withSame, limit); err == nil {
			t.Fatalf("output that ends early gave %v", got)
		}
	})
}

func TestWhatTheImagesVersionWritesIsRead(t *testing.T) {
	const block, written = 64 << 10, `<superblock uuid="" time="1" transaction="2" data_block_size="128" nr_data_blocks="0">
  <diff left="1" right="2">
    <same begin="0" length="4"/>
    <different begin="4" length="1"/>
    <same begin="5" length="5"/>
    <same begin="20" length="5"/>
    <left_only begin="25" length="5"/>
    <right_only begin="40" length="2"/>
  </diff>
</superblock>` // by thin_delta 1.1.0
	want := []changes.Extent{
		changes.Between(4*block, 5*block), changes.Between(25*block, 30*block), changes.Between(40*block, 42*block),
	}
	if got, err := parseDelta(strings.NewReader(written), false, maxExtents); !slices.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func TestADeltaWithAnUnknownOrImpossibleLineIsRefused(t *testing.T) {
	for _, lines := range []string{
		`<range begin="1" data_begin="2" length="3"/>`,
		`<different length="1" begin="5"/>`,
		`<different begin="-1" length="1"/>`,
		`<different begin="9223372036854775807" length="1"/>`,
		`<different begin="5" length="2"/>` + "\n" + `<same begin="6" length="1"/>`,
		"</superblock>\n" + `<different begin="5" length="2"/>`,
	} {
		text := `<superblock data_block_size="128">` + "\n" + lines + "\n</superblock>\n"
		if got, err := parseDelta(strings.NewReader(text), false, maxExtents); err == nil {
			t.Errorf("%s gave %v", lines, got)
		}
	}
}

func TestVersionsThatMissChangesAreNotUsed(t *testing.T) {
	for version, sound := range map[string]bool{
		"0.8.5": false, "0.9.0": true, "1.0.0": false, "1.0.5": false, "1.0.6": true, "1.0.14": true, "1.1.0": true,
		"2.0.0": true, "unknown": false,
	} {
		if soundDelta.MatchString(version) != sound {
			t.Errorf("%s counts as sound: %v", version, !sound)
		}
	}
}
