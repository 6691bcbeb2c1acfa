//go:build long

package controller

import (
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
)

const long = true

func TestAStandbyThatStaysAwayIsReplaced(t *testing.T) {
	s := withStandbys(t, 3)
	s.PeerKeys = "replaceStandbyAfter: 1s"
	c := start(t, s)
	v := c.written(c.a, "data")
	away := c.AwaitSet(t, v)
	c.kill(away)
	other := c.AwaitSet(t, v)
	c.revive(away)
	c.awaitOn(other, v)

	// A deletion reaches a node that was away meanwhile, also through a controller that has been restarted.
	c.kill(other)
	harness.Must(t, v.Delete(t.Context()))
	c.Controller.Restart(t)
	c.revive(other)
	c.awaitNone(v)
}

func TestTwoControllersAgreeOnEachStandby(t *testing.T) {
	s := withStandbys(t, 4)
	c := start(t, s)
	s.Issue, s.Leftovers = c.Issue, nil
	s.Controller, s.Nodes = &harness.Host{Name: "rival", Folder: "rival"}, []harness.Host{{Name: "spare", Folder: "spare"}}
	rival := harness.Start(t, s)
	rival.Addresses = c.Addresses
	var volumes []*harness.Volume
	for range 2 {
		// Both controllers start at once, and find volumes that have no standby.
		for _, node := range c.Nodes[1:] {
			c.kill(node)
		}
		for range 3 {
			volumes = append(volumes, c.Volume(t, harness.Claim{Parameters: map[string]string{"csi.storage.k8s.io/pvc/namespace": ""}}))
		}
		rival.Controller.Restart(t)
		c.Controller.Restart(t)
		for _, node := range c.Nodes[1:] {
			node.Start(t)
		}
		for _, v := range volumes {
			c.AwaitSet(t, v)
		}
	}
	nodesOf := func() (nodes []string) {
		for _, standby := range c.standbys(volumes...).Copies {
			nodes = append(nodes, standby.Node)
		}
		return nodes
	}
	before := nodesOf()
	if c.awaitRound(c.a); !slices.Equal(nodesOf(), before) || len(before) != len(volumes) {
		t.Errorf("the standbys were on %q, and are on %q", before, nodesOf())
	}
}

func TestAStandbyThatOutgrowsItsNodeStaysUntilAnotherIsWhole(t *testing.T) {
	s := withStandbys(t, 3)
	harness.MountSmall(t, diskOf(t, "node2"), "128M")
	c := start(t, s)
	roomy := c.Nodes[2]
	c.kill(roomy)
	v := c.written(c.a, "data")
	c.awaitOn(c.b, v)
	c.AwaitSet(t, v)
	harness.Must(t, second(v.Expand(t.Context(), 256*harness.MiB)))
	large := c.Volume(t, harness.Claim{Size: 256 * harness.MiB})
	c.AwaitStandbys(t, func(all adminapi.Standbys) bool {
		return len(all.Missing) == 1 && strings.Contains(all.Missing[0].Why, "room")
	}, large)
	harness.Must(t, large.Delete(t.Context()))

	// The new node cannot reach the volume's, though the controller's connection stands.
	c.a.Link.RefuseNew()
	c.revive(roomy)
	c.AwaitStandbys(t, func(all adminapi.Standbys) bool {
		return len(all.Copies) == 2 && all.Copies[1].Problem != ""
	}, v)
	if old, whole := c.standbys(v).Of(v.ID); !whole || old.Node != c.b.Name {
		t.Fatalf("while the new standby is not whole, the old one is %+v", old)
	}
	c.a.Link.Mend(t)
	c.awaitOn(roomy, v)
	if grown, _ := c.standbys(v).Of(v.ID); grown.Size < v.Capacity {
		t.Errorf("the standby is %+v", grown)
	}
}

func TestALostNodesStandbyOutlastsItsVolumeAndThenItsPromotion(t *testing.T) {
	s := withStandbys(t, 3)
	api := withKubernetes(t, &s)
	c := start(t, s)
	old := c.written(c.a, "data")
	heir := c.AwaitSet(t, old)
	c.kill(c.a)
	api.Remove("nodes/" + c.a.Name)
	harness.Must(t, old.Delete(t.Context()))
	promoted := c.Volume(t, old.FromStandby(heir))
	promoted.MountIn(t, harness.PodWithUID("db")).Want(t, "data")
	c.AwaitSet(t, promoted)
	if c.awaitRound(heir); len(c.standbys(old).Copies) != 1 {
		t.Fatal("the standby went before the claim was bound to the promoted volume")
	}

	const volume = `{"spec": {"csi": {"driver": "local.csi.hawser.io", "volumeHandle": %q},
		"claimRef": {"namespace": "shop", "name": "data"}}, "status": {"phase": %q}}`
	api.Set("persistentvolumes/old", volume, old.ID, "Released")
	api.Set("persistentvolumes/new", volume, promoted.ID, "Bound")
	c.awaitNone(old)
	// The old volume is kept, and gets no standby.
	c.revive(c.a)
	c.awaitRound(c.a)
	c.awaitNone(old)
	c.want(old, c.a, "data")
	harness.Must(t, old.Delete(t.Context()))
}

// turnBack gives a node the disk that it had before its volumes' first pass.
func (c cluster) turnBack(node *harness.Server) {
	c.t.Helper()
	c.shell(`rm "$1"/.hawser/stamps/*`, c.disk(node))
}

// discard deletes a volume's standbys as a person would.
func (c cluster) discard(v *harness.Volume) {
	c.t.Helper()
	for _, standby := range c.standbys(v).Copies {
		request := adminapi.DeleteRequest{ID: v.FromStandby(nil).FromSnapshot, Node: standby.Node}
		c.Controller.Ask(c.t, adminapi.DeleteItem, request, &struct{}{})
	}
}

func TestAReplacedStandbyStaysIfItsVolumeHasGoneBack(t *testing.T) {
	s := withStandbys(t, 3)
	s.PeerKeys = "replaceStandbyAfter: 1s"
	c := start(t, s)
	v := c.written(c.a, "data")
	away := c.AwaitSet(t, v)
	c.kill(away)
	c.a.Stop(t)
	c.turnBack(c.a)
	c.revive(c.a)
	c.AwaitSet(t, v)
	c.awaitRound(c.a) // after which the old standby may not read the volume
	c.revive(away)
	all := c.AwaitStandbys(t, func(all adminapi.Standbys) bool { return len(all.Copies) < 2 || all.Copies[0].Diverged }, v)
	if all.Copies[0].Node != away.Name {
		t.Fatalf("the standby on %s had what the volume has lost, and there are only %+v", away.Name, all.Copies)
	}
	c.discard(v)
}

func TestASealedStandbyIsKeptFromANodeThatHasLostWrites(t *testing.T) {
	c := start(t, withStandbys(t, 2))
	v := c.written(c.a, "data")
	c.AwaitSet(t, v)
	ask := func(method adminapi.Method) {
		t.Helper()
		harness.Must(t, second(c.AskStandbys(t.Context(), method, harness.StandbyRequest(v))))
	}
	detached := func() bool {
		return slices.ContainsFunc(c.inventory().Items, func(item adminapi.Item) bool { return item.Detached })
	}
	ask(adminapi.SealStandbys)
	c.turnBack(c.a)
	if ask(adminapi.ReleaseStandbys); !detached() {
		t.Error("an abandoned promotion has deleted a standby that is newer than its volume")
	}
	c.a.Stop(t)
	c.shell(`rm -r "$1"/[!.]* "$1"/.hawser/*/*`, c.disk(c.a))
	if c.revive(c.a); detached() {
		t.Error("the last copy is listed as one whose volume exists")
	}
	c.discard(v)
	if c.awaitRound(c.a); len(c.standbys(v).Copies) > 0 {
		t.Error("a volume whose data is lost has got a new standby, which its deletion would leave behind")
	}
}

// loseANodeWithTwoStandbys leaves a volume's node dead. Only the standby on heir has the write "newest".
func loseANodeWithTwoStandbys(t *testing.T) (c cluster, v *harness.Volume, stale, heir *harness.Server) {
	s := withStandbys(t, 3)
	s.PeerKeys = "replaceStandbyAfter: 1s"
	c = start(t, s)
	pod := c.volume(c.a).Mount(t, c.a)
	v = pod.Volume
	stale = c.AwaitSet(t, v)
	c.kill(stale)
	pod.Write(t, "newest")
	pod.Unmount(t)
	heir = c.AwaitSet(t, v)
	c.kill(c.a)
	c.revive(stale)
	return c, v, stale, heir
}

func TestARestoreWaitsForTheStandbyThatWasSealed(t *testing.T) {
	c, v, stale, heir := loseANodeWithTwoStandbys(t)
	harness.Must(t, second(c.AskStandbys(t.Context(), adminapi.SealStandbys, harness.StandbyRequest(v))))
	c.kill(heir)
	claim := v.FromStandby(stale)
	claim.Parameters = map[string]string{"standbyEvery": "0"}
	harness.WantCode(t, second(c.Create(c.once, claim)), codes.Unavailable, heir.Name)
	c.revive(heir)
	c.want(c.Volume(t, claim), stale, "newest")
	c.discard(v)
	c.revive(c.a)
}

func TestARestoreTakesOnlyTheStandbyThatItsIDNames(t *testing.T) {
	c, v, stale, heir := loseANodeWithTwoStandbys(t)
	for _, node := range []*harness.Server{stale, heir} { // the first seal is that of a promotion that was given up
		request := harness.StandbyRequest(v)
		request.Node = node.Name
		harness.Must(t, second(c.AskStandbys(t.Context(), adminapi.SealStandbys, request)))
	}
	c.kill(heir)
	c.Controller.Restart(t)
	claim := v.FromStandby(stale)
	claim.FromSnapshot = csiid.OnKeeper(claim.FromSnapshot, heir.Name)
	claim.Parameters = map[string]string{"standbyEvery": "0"}
	harness.WantCode(t, second(c.Create(c.once, claim)), codes.Unavailable, "whole standby")
	c.revive(heir)
	c.want(c.Volume(t, claim), stale, "newest")
	claim.Node = heir
	c.want(c.Volume(t, claim), heir, "newest")
	c.discard(v)
	c.revive(c.a)
}

func TestThePassesOfANewStandbyDoNotHideThatItsVolumeHasGoneBack(t *testing.T) {
	s := withStandbys(t, 3)
	s.PeerKeys = "replaceStandbyAfter: 1s"
	c := start(t, s)
	v := c.written(c.a, "data")
	write := func(texts ...string) {
		pod := v.Mount(t, c.a)
		for _, text := range texts {
			pod.Write(t, text)
			c.AwaitSet(t, v)
		}
		pod.Unmount(t)
	}
	away, earlier := c.AwaitSet(t, v), t.TempDir()
	c.shell(`cp "$1"/.hawser/stamps/* "$2"`, c.disk(c.a), earlier)
	write("lost")
	c.kill(away)
	c.a.Stop(t)
	c.shell(`cp "$2"/* "$1"/.hawser/stamps`, c.disk(c.a), earlier)
	c.revive(c.a)
	c.AwaitSet(t, v)
	write("1", "2", "3", "4", "5")
	c.revive(away)
	judged := func(all adminapi.Standbys) bool { return len(all.Copies) < 2 || all.Copies[0].Diverged }
	if all := c.AwaitStandbys(t, judged, v); all.Copies[0].Node != away.Name {
		t.Fatalf("the standby on %s had what the volume has lost, and there are only %+v", away.Name, all.Copies)
	}
	c.discard(v)
}

func TestADeletionTakesAStandbyThatNeverSawItsVolumeGoBack(t *testing.T) {
	c := start(t, withStandbys(t, 2))
	v := c.written(c.a, "data")
	c.AwaitSet(t, v)
	c.kill(c.b)
	c.turnBack(c.a)
	harness.Must(t, v.Delete(t.Context()))
	c.revive(c.b)
	c.awaitNone(v)
}

func TestAPlainIDStandsForTheNewestStandby(t *testing.T) {
	c, v, stale, heir := loseANodeWithTwoStandbys(t)
	request := harness.StandbyRequest(v)
	request.Node = stale.Name
	harness.Must(t, second(c.AskStandbys(t.Context(), adminapi.SealStandbys, request)))
	claim := v.FromStandby(heir)
	claim.Parameters = map[string]string{"standbyEvery": "0"}
	c.want(c.Volume(t, claim), heir, "newest")
	if ids := idsOn(stale, c.inventory().Items); !slices.Equal(ids, []string{csiid.OnKeeper(claim.FromSnapshot, stale.Name)}) {
		t.Errorf("the older standby is listed as %q", ids)
	}
	c.discard(v)
	c.revive(c.a)
}

func TestAVolumeWhosePodRunsOnOutlastsAnAbandonedPromotion(t *testing.T) {
	s := withStandbys(t, 2)
	s.PeerKeys = "replaceStandbyAfter: 1s"
	api := withKubernetes(t, &s)
	c := start(t, s)
	pod := c.volume(c.a).MountIn(t, harness.PodWithUID("db"))
	v := pod.Volume
	pod.Write(t, "first")
	c.AwaitSet(t, v)
	harness.Must(t, second(c.AskStandbys(t.Context(), adminapi.SealStandbys, harness.StandbyRequest(v))))
	c.AwaitStandbys(t, func(all adminapi.Standbys) bool { return all.Copies[0].Lag > 3*time.Second }, v)
	if c.awaitRound(c.a); !c.standbys(v).Copies[0].Sealed {
		t.Fatal("the seal has ended, though the pod was deleted by force")
	}
	api.Set("pods/shop/db", `{"metadata": {"uid": "db"}, "spec": {"nodeName": "node1"}}`)
	c.AwaitSet(t, v)

	claim := v.FromStandby(c.b)
	claim.Parameters = map[string]string{"standbyEvery": "0"}
	promoted := c.Volume(t, claim)
	pod.Write(t, "second")
	c.AwaitSet(t, v)
	c.want(promoted, c.b, "first")
	pod.Unmount(t)
	c.want(c.Volume(t, claim), c.b, "second")
	c.discard(v)
}

func TestAStandbyMovesOnIfItsNodeLacksRoomForAPass(t *testing.T) {
	const size = 32 * harness.MiB
	s := withStandbys(t, 3)
	harness.MountSmall(t, diskOf(t, "node2"), "56M")
	harness.MountSmall(t, diskOf(t, "node3"), "56M")
	c := start(t, s)
	pod := c.Volume(t, harness.Claim{Block: true, Size: size}).Mount(t, c.a)
	v := pod.Volume
	// The whole volume changes while its standby's node can ask for no pass.
	overwrite := func(label string) {
		on := c.AwaitSet(t, v)
		resume := c.hang(on)
		harness.Must(t, c.a.Machine.WriteAt(pod.Path, 0, harness.Pattern(label, size)))
		resume()
	}
	for _, label := range []string{"there", "and back"} {
		overwrite(label)
	}

	// With no other node the standby keeps its instant.
	last := c.AwaitSet(t, v)
	other := map[bool]*harness.Server{true: c.Nodes[2], false: c.b}[last == c.b]
	c.kill(other)
	overwrite("last")
	all := c.AwaitStandbys(t, func(all adminapi.Standbys) bool {
		return len(all.Copies) == 1 && len(all.Missing) == 1 && strings.Contains(all.Missing[0].Why, "room")
	}, v)
	if !all.Copies[0].Whole {
		t.Errorf("a standby that cannot follow is listed as %+v", all)
	}
	c.revive(other)
	c.AwaitSet(t, v)
	claim := v.FromStandby(c.a)
	claim.Parameters = map[string]string{"standbyEvery": "0"}
	harness.WantData(t, c.a.Machine, c.Volume(t, claim).Mount(t, c.a).Path, 0, harness.Pattern("last", size))
}
