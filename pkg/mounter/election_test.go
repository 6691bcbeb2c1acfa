package mounter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/test/harness"
)

// sharedDisk returns one blank disk as each of several nodes sees it.
func sharedDisk(t *testing.T, nodes int) (views []*disk) {
	file := filepath.Join(harness.Dir(t), harness.NewName("disk"))
	harness.Must(t, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, 24*harness.MiB)))
	for range nodes {
		device, err := loop.Attach(file, loop.Options{Label: filepath.Base(file)})
		harness.Must(t, err)
		view, err := openDisk(device)
		harness.Must(t, err)
		t.Cleanup(func() {
			view.close()
			ours := func(s loop.Status) bool { return s.Label == filepath.Base(file) }
			harness.Must(t, loop.Detach(context.Background(), device, ours))
		})
		views = append(views, view)
	}
	return views
}

func TestOneOfManyNodesGetsToEncrypt(t *testing.T) {
	views := sharedDisk(t, 4)
	for range 10 {
		outcomes := make([]error, len(views))
		var nodes sync.WaitGroup
		for i, view := range views {
			nodes.Go(func() { outcomes[i] = view.bid(t.Context(), fmt.Sprint("node", i)) })
		}
		nodes.Wait()
		owner, _, err := views[0].formatMark().owner()
		harness.Must(t, err)
		for i, outcome := range outcomes {
			if won := owner == fmt.Sprint("node", i); won != (outcome == nil) || fault.Busy.Ignore(outcome) != nil {
				t.Fatalf("%q signed the mark, and the bids gave %v", owner, outcomes)
			}
		}
		harness.Must(t, views[0].formatMark().drop())
	}
}

func TestOnlyTheNodeThatBeganAnEncryptionResumesIt(t *testing.T) {
	for name, leave := range map[string]func(*disk) error{
		"a bid":  func(d *disk) error { return d.writeBid("first", bidPrefix+"first") },
		"a mark": func(d *disk) error { return d.awaitRightToEncrypt(t.Context(), "first") },
	} {
		views := sharedDisk(t, 2)
		harness.Must(t, leave(views[0]))
		if err := views[1].bid(t.Context(), "second"); !errors.Is(err, fault.Busy) || !strings.Contains(err.Error(), "first") {
			t.Errorf("after %s, the second node got %v", name, err)
		}
		harness.Must(t, views[0].awaitRightToEncrypt(t.Context(), "first"))
	}
}
