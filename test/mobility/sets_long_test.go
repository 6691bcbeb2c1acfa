//go:build long

package mobility

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestSeveralSetsAtOnceAreEachOneInstant(t *testing.T) {
	wantSetsOfOneInstant(startSetNode(t), backup.MaxMembers, 2, 3, 2)
}

func TestASetWithAMissingMemberIsBackedUpAsMixed(t *testing.T) {
	n := startSetNode(t)
	pods, volumes := n.pods(2)
	writer := harness.Alternate(t, pods...)
	taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{Members: 3}, volumes...)
	harness.Must(t, err)
	writer.Stop()
	n.wantMixed("only 2 of the set's 3", taken...)
	n.wantSets("mixed", 1)
	for _, restored := range n.restoreAll(taken) {
		harness.WantOneInstant(t, 1, restored)
	}
}

// killDuring runs work, and restarts the server at a random time within the span, or else when the target has
// the first of the work's backups.
func (n setNode) killDuring(span time.Duration, work func() error) {
	before, ended := len(n.list(n.t)), make(chan error, 1)
	go func() { ended <- work() }()
	if span > 0 {
		time.Sleep(rand.N(span))
	} else {
		harness.Eventually(n.t, func() error {
			if len(n.list(n.t)) == before {
				return errors.New("no member is saved")
			}
			return nil
		})
	}
	n.Node.Restart(n.t)
	harness.Must(n.t, <-ended)
}

func TestKillsNeverMakeAFalseInstant(t *testing.T) {
	for name, whole := range map[string]bool{"set": false, "group": true} {
		t.Run(name, func(t *testing.T) {
			n := startSetNode(t)
			pods, volumes := n.pods(3)
			writer := harness.Alternate(t, pods...)
			var taken []*csi.Snapshot
			take := func() (err error) {
				if !whole {
					taken, err = harness.BackUpSet(t.Context(), "nas", backup.Membership{}, volumes...)
					return err
				}
				group, err := n.BackUpGroup(t.Context(), "", "nas", volumes[0].ID, volumes[1].ID, volumes[2].ID)
				taken = make([]*csi.Snapshot, len(volumes))
				for _, member := range group.GetSnapshots() {
					taken[slices.IndexFunc(volumes, func(v *harness.Volume) bool { return v.ID == member.GetSourceVolumeId() })] = member
				}
				return err
			}
			began := time.Now()
			harness.Must(t, take())
			span := time.Since(began)
			for _, span := range []time.Duration{0, span, span, span} {
				least := writer.Advance(t)
				n.killDuring(span, take)
				why, copies := backup.WhyMixed(n.records(taken...)), n.restoreAll(taken)
				t.Logf("after a kill, the set is mixed because of %q", why)
				if why == "" {
					harness.WantOneInstant(t, least, copies...)
				} else if whole {
					t.Error("a group is mixed")
				}
			}
			if all := n.list(t); len(all) != 5*len(volumes) {
				t.Errorf("five sets have left %d backups", len(all))
			}
		})
	}
}
