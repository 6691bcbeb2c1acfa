package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const (
	// standbyGrace is how far a lag may exceed two intervals. The alert HawserStandbyLate has the same figure.
	standbyGrace = time.Minute
	standbyRows  = 20
)

// checkStandbys goes by the claims, so that it also finds one of which no node that answers knows.
func (s *collector) checkStandbys() {
	var listed *adminapi.Standbys
	for _, answer := range s.answers {
		if a := answer.Standbys; a != nil && (listed == nil || len(a.Unasked) < len(listed.Unasked)) {
			listed = a
		}
	}
	if listed == nil {
		return
	}
	copies, missing := map[string][]adminapi.Standby{}, map[string]string{}
	for _, standby := range listed.Copies {
		copies[standby.Volume] = append(copies[standby.Volume], standby)
	}
	for _, lack := range listed.Missing {
		missing[lack.Volume] = lack.Why
	}
	for _, c := range s.bound {
		id := c.volume.Spec.CSI.VolumeHandle
		for _, standby := range copies[id] {
			standby.Claim = c.Namespace + "/" + c.Name
			s.Standbys = append(s.Standbys, standby)
		}
		if len(copies[id]) > 0 {
			s.checkStandby(c, copies[id][0], missing[id])
		} else if c.wantsStandby() {
			s.add(c.about(), "NoStandby", noStandbyCure, "it would not outlive its node: %s",
				cmp.Or(missing[id], "no node that answers has its standby, or knows that it should have one"))
		}
	}
	slices.SortStableFunc(s.Standbys, func(a, b adminapi.Standby) int { return cmp.Compare(b.Lag, a.Lag) })
}

const noStandbyCure = "cure any problem that is listed for a node or its store, or make room in that store on another " +
	"node; the controller then places the standby by itself"

func (c boundClaim) wantsStandby() bool {
	csi := c.volume.Spec.CSI
	every, _ := time.ParseDuration(strings.ToLower(params.New(csi.VolumeAttributes).String("standbyEvery", "")))
	return csi.Driver == wellknown.LocalDriver && every > 0
}

func (s *collector) checkStandby(c boundClaim, standby adminapi.Standby, whyMissing string) {
	store, handle, _ := csiid.Volume.Parse(standby.Volume)
	discard := "kubectl hawser orphans --delete " + csiid.Standby.Encode(store, handle)
	switch {
	case standby.Diverged:
		s.add(c.about(), "StandbyDiverged", "mount the right disk on "+standby.Source+"; or have the claim take the "+
			"standby's data with kubectl hawser recover "+standby.Source+"; or, if the volume is right, "+discard,
			"its standby on %s may be the last good copy, and follows it no longer: %s", standby.Node, standby.Problem)
	case standby.Sealed:
		s.add(c.about(), "StandbySealed", "if the drain or recover that sealed it has stopped, run that command again; "+
			"if the claim is to stay on "+standby.Source+" and its data is well, "+discard+" to have a new one made",
			"its standby on %s is sealed for a promotion, %s behind", standby.Node, lagOf(standby))
	case standby.Late() > standbyGrace:
		s.add(c.about(), "StandbyLate", "cure any problem that is listed for "+standby.Source+" or "+standby.Node+
			", and open the port of peers.listen between them; a standby that keeps failing is replaced by itself",
			"its standby on %s is %s behind: %s", standby.Node, lagOf(standby),
			cmp.Or(standby.Problem, "the pod writes faster than the passes copy"))
	case whyMissing != "" && (standby.Whole || standby.Problem != ""): // otherwise its first pass is under way
		s.add(c.about(), "NoStandby", noStandbyCure, "it would not outlive its node: %s", whyMissing)
	}
}

func lagOf(standby adminapi.Standby) string {
	if !standby.Whole {
		return "-"
	}
	return duration.HumanDuration(standby.Lag)
}

// printStandbys shows those that are furthest behind, so that a large cluster fits a screen.
func printStandbys(table io.Writer, all []adminapi.Standby) {
	if len(all) > 0 {
		fmt.Fprintln(table, "\nSTANDBY OF\tFROM\tON\tLAG\tSTATE")
	}
	for _, standby := range all[:min(len(all), standbyRows)] {
		state := "following"
		switch {
		case standby.Sealed:
			state = "sealed"
		case standby.Diverged:
			state = "diverged"
		case standby.Problem != "":
			state = "failing"
		case !standby.Whole:
			state = "copying"
		case standby.OneOff:
			state = "for a drain"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", standby.Claim, standby.Source, standby.Node, lagOf(standby), state)
	}
	if more := len(all) - standbyRows; more > 0 {
		fmt.Fprintf(table, "and %d with less lag, which -o json shows\n", more)
	}
}
