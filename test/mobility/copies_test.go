package mobility

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness"
)

// pair is two nodes that are peers.
type pair struct {
	a, b      node
	addresses [2]string
	metrics   string
	issue     func(name string) map[string]string
}

func startPair(t testing.TB) (p pair) {
	t.Helper()
	p.issue, p.metrics = harness.Authority(t), harness.FreeAddress()
	p.addresses = [2]string{harness.FreeAddress(), harness.FreeAddress()}
	peers := func(listen string) string {
		return fmt.Sprintf("peers: {listen: %q, addresses: [%q, %q], secretDir: %s}",
			listen, p.addresses[0], p.addresses[1], harness.SecretDir(t, p.issue(harness.PeerName)))
	}
	p.a = startNode(t, "a", peers(p.addresses[0]))
	p.b = startNode(t, "b", peers(p.addresses[1]), "--http-endpoint", p.metrics)
	return p
}

func TestTreeArrivesWholeOnAnotherNode(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	source := p.a.Volume(t, harness.Claim{Parameters: directory}).Mount(t, p.a.Node)
	shell(t, plant, source.Path)
	want := describe(t, source.Path)
	for _, claim := range []harness.Claim{{FromVolume: source.Volume.ID}, {FromSnapshot: snapshot(t, source.Volume)}} {
		claim.Parameters = directory
		if got := describe(t, p.b.Volume(t, claim).Mount(t, p.b.Node).Path); got != want {
			t.Errorf("got\n%s\nwant\n%s", got, want)
		}
	}
}

func TestImageArrivesSparseAndOutlivesItsSource(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	source := p.a.Volume(t, harness.Claim{Size: 4 * harness.GiB}).Mount(t, p.a.Node)
	source.Write(t, "then")
	id := snapshot(t, source.Volume)
	source.Write(t, "now")
	claim := harness.Claim{Name: "restored", FromSnapshot: id, Size: 5 * harness.GiB, Parameters: inOther}
	restored := p.b.Volume(t, claim)
	shell(t, `[ "$(du -sm "$1" | cut -f1)" -lt 20 ]`, p.b.dir)
	restored.Mount(t, p.b.Node).Want(t, "then")

	harness.Must(t, p.a.DeleteSnapshot(t.Context(), id))
	if again := p.b.Volume(t, claim); again.ID != restored.ID {
		t.Errorf("the same request made %s and %s", restored.ID, again.ID)
	}
	claim.Name = ""
	_, err := p.b.Create(t.Context(), claim)
	harness.WantCode(t, err, codes.NotFound)
	_, err = p.b.Create(t.Context(), harness.Claim{Name: "restored", FromVolume: source.Volume.ID, Size: claim.Size, Parameters: inOther})
	harness.WantCode(t, err, codes.AlreadyExists, "another source")
}

func TestCopyThatCannotWorkIsRefusedAndLeavesNothing(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	source := p.a.Volume(t, harness.Claim{Size: 64 * harness.MiB}).Mount(t, p.a.Node)
	source.Write(t, "data")
	id := snapshot(t, source.Volume)
	refused := func(claim harness.Claim, code codes.Code, words string) {
		t.Helper()
		claim.FromSnapshot = id
		_, err := p.b.Create(harness.Once(t.Context()), claim)
		harness.WantCode(t, err, code, words)
		wantEmpty(t, p.b.dir+"/*")
	}
	refused(harness.Claim{}, codes.OutOfRange, "its source has")
	refused(harness.Claim{Size: 1 << 45}, codes.ResourceExhausted, "free")
	refused(harness.Claim{Size: harness.GiB, FsType: "xfs"}, codes.InvalidArgument, "holds ext4")
	refused(harness.Claim{Size: harness.GiB, Parameters: directory}, codes.InvalidArgument, "kubectl hawser move")
	shell(t, `printf rot | dd of="$(echo "$1"/disk/.hawser/snapshots/*/0)" bs=1M seek=50 conv=notrunc`, p.a.dir)
	refused(harness.Claim{Size: harness.GiB}, codes.FailedPrecondition, "damaged")
	p.a.Node.Kill(t)
	refused(harness.Claim{Size: harness.GiB}, codes.Unavailable, "check that Hawser runs there")
}

func TestWithoutPeersThePodMustGoToTheData(t *testing.T) {
	t.Parallel()
	a, b := startNode(t, "a", ""), startNode(t, "b", "")
	id := snapshot(t, a.Volume(t, harness.Claim{}))
	for _, parameters := range []map[string]string{nil, inOther} {
		_, err := b.Create(t.Context(), harness.Claim{FromSnapshot: id, Parameters: parameters})
		harness.WantCode(t, err, codes.ResourceExhausted, "on the node a")
	}
}

func TestOnlyAPeerIsAnswered(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	id := snapshot(t, p.a.Volume(t, harness.Claim{}))
	answered := func(secret map[string]string, id string) bool {
		answer, err := harness.CallPeer(t.Context(), harness.DialPeer(t, p.addresses[0], secret), "Find", id, "")
		return err == nil && answer.Failure == nil
	}
	peer, foreign := p.issue(harness.PeerName), harness.Authority(t)(harness.PeerName)
	foreign["ca.crt"] = peer["ca.crt"]
	if !answered(peer, id) {
		t.Error("a peer was not answered")
	}
	for who, was := range map[string]bool{
		"plain TCP":             answered(nil, id),
		"no certificate":        answered(map[string]string{"ca.crt": peer["ca.crt"]}, id),
		"another name":          answered(p.issue("web"), id),
		"another authority":     answered(foreign, id),
		"a path":                answered(peer, "v1:disk:../other"),
		"the store's own files": answered(peer, "v1:disk:.hawser"),
	} {
		if was {
			t.Errorf("%s was answered", who)
		}
	}
}

func TestServerWithNoControllerTakesNoOrders(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	v := p.a.Volume(t, harness.Claim{})
	for _, name := range []string{harness.PeerName, harness.ControllerName} {
		controller := csi.NewControllerClient(harness.DialPeer(t, p.addresses[0], p.issue(name)))
		_, err := controller.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: v.ID})
		if code := status.Code(err); code != codes.PermissionDenied && code != codes.Unimplemented {
			t.Errorf("a delete by %s: %v", name, err)
		}
	}
	v.Mount(t, p.a.Node)
}

// large makes a raw volume that takes a while to copy, and returns its checksum.
func (n node) large(t testing.TB, mib int) (*harness.Volume, string) {
	t.Helper()
	pod := n.Volume(t, harness.Claim{Block: true, Size: int64(mib) * harness.MiB}).Mount(t, n.Node)
	sum := shell(t, `dd if=/dev/urandom of="$1" bs=1M count="$2" iflag=fullblock oflag=direct; cksum <"$1"`, pod.Path, fmt.Sprint(mib))
	pod.Unmount(t)
	return pod.Volume, sum
}

func TestCopyOutlivesItsCallerAndWhatAKillLeftIsRemoved(t *testing.T) {
	p := startPair(t)
	source, _ := p.a.large(t, 256)
	before, _ := harness.LocalContents(p.a.dir + "/*")
	claim := harness.Claim{Name: "clone", Block: true, FromVolume: source.ID, Size: source.Capacity}
	ask := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(harness.Once(t.Context()), limit)
		defer cancel()
		_, err := p.b.Create(ctx, claim)
		return err
	}
	for begun := false; !begun; {
		if ask(5*time.Millisecond) == nil {
			t.Fatal("the copy ended before it could be seen")
		}
		work, _ := filepath.Glob(p.b.dir + "/disk/.hawser/work/*")
		begun = len(work) > 0
	}
	harness.Must(t, p.a.Node.Process().Signal(syscall.SIGSTOP))
	defer func() { _ = p.a.Node.Process().Signal(syscall.SIGCONT) }()
	harness.WantCode(t, ask(4*time.Second), codes.Aborted, "of about 256 MiB")
	if page := harness.Metrics(t, p.metrics); !strings.Contains(page, `hawser_copies_in_progress{store="disk"} 1`) {
		t.Errorf("the metrics show no copy:\n%s", page)
	}

	p.b.Node.Restart(t)
	p.a.Node.Restart(t)
	wantEmpty(t, p.b.dir+"/*")
	harness.Eventually(t, func() error {
		if after, _ := harness.LocalContents(p.a.dir + "/*"); len(after) != len(before) {
			return fmt.Errorf("the source's store holds %q", after)
		}
		return nil
	})
}

// TestStormOfCopies kills either side at random while volumes go back and forth.
func TestStormOfCopies(t *testing.T) {
	t.Parallel()
	p, random := startPair(t), rand.New(rand.NewPCG(harness.StormSeed(), 0))
	ctx := harness.RetryIf(t.Context(), func(error) bool { return true })
	image, sum := p.a.large(t, 48)
	files := p.a.Volume(t, harness.Claim{Parameters: directory}).Mount(t, p.a.Node)
	shell(t, plant, files.Path)
	want := describe(t, files.Path)
	files.Unmount(t)

	volumes, to, from := []*harness.Volume{image, files.Volume}, p.b, p.a
	kills, copies := 0, 0
	for kills < harness.StormKills(10) {
		var moves errgroup.Group
		for i, v := range volumes {
			moves.Go(func() (err error) {
				claim := harness.Claim{
					Name: harness.NewName("pvc"), FromVolume: v.ID, Block: v.Block, Size: v.Capacity, Parameters: v.Parameters,
				}
				if volumes[i], err = to.Create(ctx, claim); err != nil {
					return err
				}
				return v.Delete(ctx)
			})
		}
		for range 1 + random.IntN(2) {
			time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
			[]node{to, from}[random.IntN(2)].Node.Restart(t)
			kills++
		}
		harness.Must(t, moves.Wait())
		raw, tree := volumes[0].Mount(t, to.Node), volumes[1].Mount(t, to.Node)
		if shell(t, `cksum <"$1"`, raw.Path) != sum || describe(t, tree.Path) != want {
			t.Fatalf("after %d kills, a copy differs", kills)
		}
		raw.Unmount(t)
		tree.Unmount(t)
		wantEmpty(t, from.dir+"/*")
		to, from, copies = from, to, copies+len(volumes)
	}
	t.Logf("%d kills; %d copies", kills, copies)
}
