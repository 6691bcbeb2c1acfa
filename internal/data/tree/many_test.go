package tree_test

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/harness"
)

// fillWithMany makes far more entries than a pipeline holds at once, of every kind, down to a depth at which a walk
// closes the directories above it.
func fillWithMany(t *testing.T, root string) {
	var dirs []string
	for dir := root; len(dirs) < 70; dir += "/m" {
		must(t, os.Mkdir(dir, 0o755))
		dirs = append(dirs, dir)
	}
	for i := range 700 {
		name := fmt.Sprintf("%s/%c%d", dirs[i%len(dirs)], "az"[i/len(dirs)%2], i)
		switch {
		case i%31 == 30:
			must(t, os.Link(root+"/a0", name))
		case i%17 == 16:
			must(t, os.Symlink(fmt.Sprint(i), name))
		default:
			must(t, os.WriteFile(name, harness.Pattern(name, i), os.FileMode(0o400+i%0o400)))
			must(t, errors.Join(os.Truncate(name, int64(i%9*40_000)), os.Chown(name, i%2, i%3)))
		}
	}
	for _, dir := range dirs {
		must(t, unix.Setxattr(dir, "system.posix_acl_default", aDefaultACL, 0))
		must(t, os.Chtimes(dir, time.Unix(1e9, 0), time.Unix(1e9, 0)))
	}
}

func sendTree(t *testing.T, top tree.Dir, from, to string, options tree.CopyOptions) (tree.Digest, error) {
	builder := top.NewBuilder(to, options)
	digest, err := top.SendSealed(t.Context(), from, builder)
	return digest, cmp.Or(err, builder.Close())
}

func descriptors(t *testing.T) int {
	all, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(all)
}

func TestManyFilesAreCopiedAndRemovedWhole(t *testing.T) {
	top, dir := open(t, `:`)
	fillWithMany(t, dir+"/from")
	want, before := describe(t, dir+"/from"), descriptors(t)
	copied, err := top.Copy(t.Context(), "from", "copied", tree.CopyOptions{})
	must(t, err)
	sent, err := sendTree(t, top, "from", "sent", tree.CopyOptions{})
	if must(t, err); sent != copied {
		t.Errorf("the digests are %+v and %+v", sent, copied)
	}
	for _, name := range []string{"copied", "sent"} {
		if !maps.Equal(describe(t, dir+"/"+name), want) {
			t.Errorf("%s differs from its source", name)
		}
		if summary, err := top.Scan(t.Context(), name); summary.Entries != int64(len(want)) || err != nil {
			t.Errorf("a scan found %d of %d entries, error %v", summary.Entries, len(want), err)
		}
		must(t, top.RemoveAll(t.Context(), name))
	}

	refusal, writes := errors.New("no room"), 0
	refusing := tree.CopyOptions{BeforeWrite: func(int64) error {
		if writes++; writes%300 == 0 {
			return refusal
		}
		return nil
	}}
	_, copyErr := top.Copy(t.Context(), "from", "copied", refusing)
	_, sendErr := sendTree(t, top, "from", "sent", refusing)
	if !errors.Is(copyErr, refusal) || !errors.Is(sendErr, refusal) {
		t.Errorf("got %v and %v, want the refusal", copyErr, sendErr)
	}
	if after := descriptors(t); after != before {
		t.Errorf("%d descriptors were open before, and %d after", before, after)
	}
}
