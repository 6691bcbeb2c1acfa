package peers

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/pkg/driver/internal/node"
)

type stagedList struct {
	Staged
	ids     []string
	changed chan struct{}
}

func (s *stagedList) IDs() ([]string, <-chan struct{}) { return s.ids, s.changed }

type sentBeats struct {
	grpc.ServerStream
	ctx  context.Context
	sent chan string
}

func (s sentBeats) Context() context.Context { return s.ctx }

func (s sentBeats) SendMsg(message any) error {
	text, err := json.Marshal(message)
	s.sent <- string(text)
	return err
}

func TestABeatListsTheStagedVolumesAtOnceAndOnlyWhenTheyChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		staged := &stagedList{ids: []string{"a"}, changed: make(chan struct{})}
		stream := sentBeats{ctx: t.Context(), sent: make(chan string)}
		go func() { _ = (&Server{staged: staged}).watch(struct{}{}, stream) }()
		want := func(beat string, after time.Duration) {
			t.Helper()
			began := time.Now()
			if got := <-stream.sent; got != beat || time.Since(began) != after {
				t.Errorf("got %s after %v, want %s after %v", got, time.Since(began), beat, after)
			}
		}
		want(fmt.Sprintf(`{"staged":[%d]}`, fingerprintOf("a")), 0)
		want(`{}`, beatEvery)
		staged.changed <- struct{}{}
		want(`{}`, 0)
		staged.ids = nil
		staged.changed <- struct{}{}
		want(`{"staged":[]}`, 0)
		want(`{}`, beatEvery)
	})
}

func TestOnlyTheLivingNodesThatListAVolumeAreAsked(t *testing.T) {
	first, second := &Node{Name: "first", instance: "1"}, &Node{Name: "second", instance: "2"}
	listing := func(node *Node, ids ...string) *link { return &link{node: node, staged: fingerprints(ids)} }
	n := &Nodes{links: map[string]*link{
		"first": listing(first, "a", "b", "shared"), "first's other address": listing(first, "a", "b", "shared"),
		"second": listing(second, "failed-over", "shared"), "silent": listing(nil, "failed-over", "stranded"),
	}}
	for ids, want := range map[string]string{
		"a b":         "[first [a b]], all true, silent false",
		"shared":      "[first [shared] second [shared]], all true, silent false",
		"failed-over": "[second [failed-over]], all true, silent false",
		"a stranded":  "[first [a]], all false, silent true",
		"unstaged":    "[], all false, silent false",
	} {
		writers, all, silent := n.writersOf(strings.Fields(ids))
		var asked []string
		for _, w := range writers {
			asked = append(asked, fmt.Sprintf("%s %v", w.node.Name, w.ids))
		}
		slices.Sort(asked)
		if got := fmt.Sprintf("%v, all %t, silent %t", asked, all, silent); got != want {
			t.Errorf("%s: got %s, want %s", ids, got, want)
		}
	}
}

func TestARosterDoubtsAPauseThatMayHaveMissedAWriter(t *testing.T) {
	stage := func(id string) func(*link) { return func(l *link) { l.staged = fingerprints([]string{id}) } }
	for name, c := range map[string]struct {
		id     string
		change func(other *link)
		want   node.Outcome
	}{
		"nothing changes":                     {"a", func(*link) {}, node.Clean},
		"no node has the volume":              {"b", func(*link) {}, node.Clean},
		"a bystander falls silent":            {"a", func(other *link) { other.node = nil }, node.Clean},
		"only a silent node could have it":    {"b", func(other *link) { other.node = nil }, node.Unreachable},
		"an old node could have it":           {"b", func(other *link) { other.node.pausesPods = false }, node.OldNode},
		"a node stages it for the first time": {"b", stage("b"), node.Busy},
		"a second node stages it":             {"a", stage("a"), node.Busy},
	} {
		n := &Nodes{links: map[string]*link{
			"first": {node: &Node{instance: "1", pausesPods: true}, staged: fingerprints([]string{"a"})},
			"other": {node: &Node{instance: "2", pausesPods: true}},
		}}
		check := n.Roster(t.Context(), []string{c.id})
		if c.change(n.links["other"]); check() != c.want {
			t.Errorf("%s: got %s, want %s", name, check(), c.want)
		}
	}
}
