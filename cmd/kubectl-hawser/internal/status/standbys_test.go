package status

import (
	"regexp"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

func TestEachClaimsStandbyIsShownWithItsCure(t *testing.T) {
	s, all := installed(t), adminapi.Standbys{}
	for claim, standby := range map[string]*adminapi.Standby{
		"fine":     {Whole: true, Lag: 80 * time.Second},
		"new":      {},
		"late":     {Whole: true, Lag: 81 * time.Second, Problem: "no route to host"},
		"diverged": {Whole: true, Diverged: true},
		"sealed":   {Whole: true, Sealed: true},
		"homeless": nil,
		"unknown":  nil,
	} {
		id := "v1:disk:" + claim
		bind(s, claim, "node1")
		s.Set("persistentvolumes/pv-"+claim, "{spec: {csi: {volumeHandle: %q, volumeAttributes: {StandbyEvery: 10s}}}}", id)
		if standby != nil {
			standby.Volume, standby.Source, standby.Node, standby.Every = id, "node1", "node2", 10*time.Second
			all.Copies = append(all.Copies, *standby)
		}
	}
	bind(s, "plain", "node1")
	all.Missing = []adminapi.MissingStandby{
		{Volume: "v1:disk:new", Why: "the first pass has not ended"}, {Volume: "v1:disk:homeless", Why: "no room"},
	}
	ask := answering(t, func(_ driverpod.Server, _ []adminapi.Class, status *adminapi.Status) error {
		status.Standbys = &all
		return nil
	})
	_, screen := expect(t, s, ask, "StandbyDiverged", "NoStandby", "StandbyLate", "StandbySealed", "NoStandby")
	for _, pattern := range []string{
		"shop/late +node1 +node2 +81s +failing\nshop/fine +node1 +node2 +80s +following", "shop/new .* - +copying",
		"81s behind: no route to host", "its node: no room", "orphans --delete r1:disk:diverged",
	} {
		if !regexp.MustCompile(pattern).MatchString(screen) {
			t.Errorf("nothing is like %q in:\n%s", pattern, screen)
		}
	}
}
