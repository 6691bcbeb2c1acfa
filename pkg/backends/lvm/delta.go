package lvm

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

const (
	// deltaLimit allows for a volume of many terabytes, all of whose mappings thin_delta reads.
	deltaLimit = 30 * time.Minute
	// maxExtents keeps a list within 4 MiB.
	maxExtents = 1 << 18
)

// soundDelta matches 0.9, and 1.0.6 and later. From 1.0.0 to 1.0.5, thin_delta compares only the first block of each
// run of mapped blocks, and so misses changes.
var soundDelta = regexp.MustCompile(`^(0\.9\.|1\.0\.([6-9]|\d\d)|1\.[1-9]|[2-9]\.|[1-9]\d+\.)`)

// checkDelta fails unless a thin_delta is installed whose lists can be trusted.
func checkDelta(ctx context.Context) error {
	out, err := command.Run(ctx, "thin_delta", "-V")
	version := strings.TrimPrefix(strings.TrimSpace(string(out)), "thin_delta ")
	if err == nil && !soundDelta.MatchString(version) {
		return fault.Precondition.Errorf("thin_delta %.20q may miss changes; install 0.9, or 1.0.6 or later", version)
	}
	return err
}

// runDelta lists the blocks in which two thin devices differ, from the pool's metadata snapshot.
// If the two are one device, it lists the blocks that this has.
func runDelta(ctx context.Context, metadata, base, target string) ([]changes.Extent, error) {
	output := transfer.Pipe(ctx, func(ctx context.Context, out io.Writer) error {
		_, err := command.Command{
			Name: "thin_delta", Args: []string{"--metadata-snap", "--thin1", base, "--thin2", target, metadata},
			Output: out, Limit: deltaLimit,
		}.Run(ctx)
		return err
	})
	defer output.Close()
	return parseDelta(output, base == target, maxExtents)
}

var (
	deltaStart = regexp.MustCompile(`^<superblock .*\bdata_block_size="(\d{1,9})"`)
	deltaRange = regexp.MustCompile(`^<(same|different|left_only|right_only) begin="(\d+)" length="(\d+)" ?/>$`)
)

// parseDelta refuses any line that it does not know, since a range that is passed over would be missing from a backup.
// It returns at most limit extents, which then also cover some of the gaps between the ranges.
func parseDelta(in io.Reader, withSame bool, limit int) (extents []changes.Extent, _ error) {
	const sectorBytes = 512
	var blockBytes, end, gap int64
	var closed bool
	lines := bufio.NewScanner(in)
	for lines.Scan() {
		line := strings.TrimSpace(lines.Text())
		found := deltaRange.FindStringSubmatch(line)
		if found == nil || blockBytes == 0 || closed {
			if start := deltaStart.FindStringSubmatch(line); start != nil && blockBytes == 0 {
				sectors, _ := strconv.ParseInt(start[1], 10, 64)
				blockBytes = sectors * sectorBytes
			} else if line == "</superblock>" && blockBytes > 0 {
				closed = true
			} else if line != "" && line != "</diff>" && !strings.HasPrefix(line, "<diff ") {
				return nil, cmp.Or(lines.Err(), fmt.Errorf("thin_delta wrote the unknown line %.100q", line))
			}
			continue
		}
		begin, beginErr := strconv.ParseInt(found[2], 10, 64)
		length, lengthErr := strconv.ParseInt(found[3], 10, 64)
		if cmp.Or(beginErr, lengthErr) != nil || begin < end || length > math.MaxInt64/blockBytes-begin {
			return nil, fmt.Errorf("thin_delta wrote %.100q, which is out of order or too large", line)
		}
		end = begin + length
		if length == 0 || found[1] == "same" && !withSame {
			continue
		}
		extents = appendWithin(extents, changes.Between(begin*blockBytes, end*blockBytes), gap)
		for len(extents) > limit {
			gap = max(blockBytes, 2*gap)
			extents = coarsen(extents, gap)
		}
	}
	if err := lines.Err(); err != nil || !closed {
		return nil, cmp.Or(err, errors.New("the output of thin_delta ends early"))
	}
	return slices.Clip(extents), nil
}

// coarsen joins, in place, the extents that have at most gap bytes between them.
func coarsen(fine []changes.Extent, gap int64) []changes.Extent {
	coarse := fine[:0]
	for _, e := range fine {
		coarse = appendWithin(coarse, e, gap)
	}
	return coarse
}

// appendWithin joins an extent to the last one, if at most gap bytes lie between them.
func appendWithin(extents []changes.Extent, e changes.Extent, gap int64) []changes.Extent {
	if last := len(extents) - 1; last >= 0 && e.Offset-extents[last].End() <= gap {
		extents[last] = changes.Between(extents[last].Offset, e.End())
		return extents
	}
	return append(extents, e)
}
