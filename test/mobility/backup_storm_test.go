package mobility

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/s3"
)

var onlyKinds = flag.String("storm.kinds", "", "the kinds of volume in the storm of backups, with commas between them")

// chosenKinds are all kinds in a storm whose length is given, and otherwise a few.
func chosenKinds() []string {
	if *onlyKinds == "" && harness.StormKills(0) > 0 {
		return slices.Sorted(maps.Keys(stormKinds))
	}
	return strings.Split(cmp.Or(*onlyKinds, "busy-directory,image,raw"), ",")
}

// The storm cuts the first target off, fills the second, and takes objects from the third.
var stormTargets = []string{"s3", "nas", lossy}

const lossy = "lossy"

type storm struct {
	// local has the stores xfs, which has reflinks and is the default, ext4, and tight, which is a small ext4.
	local    *harness.Driver
	tightDir string

	targets string
	servers []*harness.Server
	link    *wire
	nas     string
	lossy   lossyTarget

	over     atomic.Bool
	restored atomic.Int64
}

// deploy starts a server that has the storm's targets, and that the storm kills.
func (s *storm) deploy(t *testing.T, name string, setup harness.Setup) *harness.Driver {
	setup.Config += "\n" + s.targets
	setup.Nodes, setup.Hidden = []harness.Host{{Name: name, Folder: name}}, []string{"canary"}
	d := harness.Start(t, setup)
	s.servers = append(s.servers, d.Node)
	return d
}

func startStorm(t *testing.T) *storm {
	s := &storm{link: wireTo(t, s3.Start(t).Address)}
	_, s.nas = directoryTarget(t)
	harness.Must(t, unix.Mount("nas", s.nas, "tmpfs", 0, "size=2G"))
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(s.nas)) })
	s.lossy.path = harness.Dir(t) + "/lossy"
	harness.Must(t, os.Mkdir(s.lossy.path, 0o700))
	s.targets = fmt.Sprintf("backups: {s3: %s, nas: {path: %s, secretDir: %s}, lossy: {path: %s, secretDir: %[3]s}}\n",
		s3Target(t, s.link.Addr().String(), s3.Bucket, s3Secret()), s.nas, harness.SecretDir(t, s3Secret()), s.lossy.path)
	s.tightDir = mountSmall(t, "tight", "ext4", 160)
	disks := harness.Dir(t) + "/disks-*/s"
	s.local = s.deploy(t, "n", harness.Setup{
		Config: fmt.Sprintf(`stores: {xfs: {backend: local, path: %s/s}, ext4: {backend: local, path: %s/s},
  tight: {backend: local, path: %s/s}}`, mountSmall(t, "xfs", "xfs", 8192), mountSmall(t, "ext4", "ext4", 4096), s.tightDir),
		Parameters: map[string]string{"store": "xfs"}, Size: 32 * harness.MiB,
		Leftovers: func() ([]string, error) { return harness.LocalContents(disks) },
	})
	return s
}

// TestStormOfBackups has a user for each kind of volume make, restore and delete backups among faults.
// Every backup that is reported good must restore byte for byte, and no restore may give other bytes.
func TestStormOfBackups(t *testing.T) {
	t.Parallel()
	s := startStorm(t)
	var users []*stormUser
	for i, kind := range chosenKinds() {
		if stormKinds[kind] == nil {
			t.Fatalf("the storm has the kinds %q, and not %q", slices.Sorted(maps.Keys(stormKinds)), kind)
		}
		users = append(users, &stormUser{
			storm: s, kind: kind, backUp: stormKinds[kind](t, s),
			target: stormTargets[(int(harness.StormSeed())+i)%len(stormTargets)],
			random: rand.New(rand.NewPCG(harness.StormSeed(), uint64(i+1))),
		})
	}
	ctx, fail := context.WithCancel(harness.RetryIf(t.Context(), func(error) bool { return true }))
	var running sync.WaitGroup
	defer running.Wait()
	defer fail()
	for _, u := range users {
		u.advance()
		running.Go(func() {
			if !t.Run(u.kind, func(t *testing.T) { u.run(ctx, t) }) {
				fail()
			}
		})
	}
	random := rand.New(rand.NewPCG(harness.StormSeed(), 0))
	pause := func() { time.Sleep(time.Duration(random.IntN(2000)) * time.Millisecond) }
	faults, done := s.faults(t, random, pause), 0
	for ; done < harness.StormKills(len(faults)) && ctx.Err() == nil; done++ {
		// A slow machine must make progress: a restore in each round, and a step of each user before its call gives up.
		seen, last := s.restored.Load(), done%len(faults) == len(faults)-1
		pause()
		for behind := slices.Clone(users); ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			if behind = slices.DeleteFunc(behind, (*stormUser).lively); len(behind) == 0 && (!last || s.restored.Load() > seen) {
				break
			}
		}
		if faults[done%len(faults)](); last {
			t.Logf("after %d faults, %d backups have been restored", done+1, s.restored.Load())
		}
	}
	s.over.Store(true)
	running.Wait()
	if t.Logf("%d faults; %d backups restored", done, s.restored.Load()); t.Failed() {
		t.Log(&s.lossy)
	}
}

type stormUser struct {
	*storm
	t            *testing.T
	kind, target string
	backUp       stormSubject
	random       *rand.Rand
	kept         []keptBackup
	advanced     atomic.Pointer[time.Time]
	outcomes     map[string]int
}

type keptBackup struct {
	stormBackup
	target string
	// losses is how many objects had been lost when the backup began.
	losses int
}

func (u *stormUser) advance()     { u.advanced.Store(new(time.Now())) }
func (u *stormUser) lively() bool { return time.Since(*u.advanced.Load()) < 30*time.Second }

// must ends the user quietly if another has failed first.
func (u *stormUser) must(ctx context.Context, err error) {
	u.t.Helper()
	if ctx.Err() != nil {
		u.t.SkipNow()
	}
	harness.Must(u.t, err)
	u.advance()
}

// run ends with a backup that no loss can excuse, if the user is then at the lossy target.
func (u *stormUser) run(ctx context.Context, t *testing.T) {
	u.t, u.outcomes = t, map[string]int{}
	defer func() { t.Log(u.outcomes, "and last to", u.target) }()
	for {
		b := keptBackup{target: u.target, losses: u.lossy.losses()}
		var err error
		b.stormBackup, err = u.backUp(ctx, t, u.target, u.random)
		u.must(ctx, err)
		u.kept = append(u.kept, b)
		if u.random.IntN(4) == 0 {
			u.readBack(b)
		}
		u.restoreAndDelete(ctx, u.random.IntN(3))
		if over := u.over.Load(); over && (u.target != lossy || b.losses == u.lossy.losses()) {
			u.restoreAndDelete(ctx, 0)
			return
		} else if !over && u.random.IntN(4) == 0 {
			u.target = stormTargets[u.random.IntN(len(stormTargets))]
		}
	}
}

// ask runs hawser-backup, which prints what it knows also when it fails.
func (u *stormUser) ask(answer any, args ...string) {
	const script = `"$@" 2>/dev/null || :`
	out := shell(u.t, script, append([]string{harness.BackupBinary(u.t), "--config", u.local.Node.ConfigFile}, args...)...)
	harness.Must(u.t, json.Unmarshal([]byte(out), answer))
	u.advance()
}

// readBack may fail, but must not take a fault for damage.
func (u *stormUser) readBack(b keptBackup) {
	var done backup.Reading
	u.ask(&done, "read-back", b.ids[0])
	for _, found := range done.Backups {
		if found.Damage != "" && b.target != lossy {
			u.t.Fatalf("a read-back says of %s: %s", found.ID, found.Damage)
		}
	}
}

// restoreAndDelete goes through the backups in any order, until only some are left.
func (u *stormUser) restoreAndDelete(ctx context.Context, leave int) {
	for len(u.kept) > leave {
		i := u.random.IntN(len(u.kept))
		b := u.kept[i]
		u.kept = slices.Delete(u.kept, i, i+1)
		u.outcomes[u.judge(ctx, b)]++
		u.must(ctx, b.remove(ctx))
	}
}

// judge lets a restore fail only if the target has lost something since the backup began, and list had said so.
func (u *stormUser) judge(ctx context.Context, b keptBackup) (outcome string) {
	for {
		losses := u.lossy.losses()
		intact, isSet := b.target != lossy || b.losses == losses, len(b.ids) > 1 && !b.group
		var listed []backup.Backup
		if !intact || isSet {
			u.ask(&listed, append([]string{"list", "-o", "json"}, b.ids...)...)
		}
		good := len(listed) == len(b.ids) && !slices.ContainsFunc(listed, func(b backup.Backup) bool { return b.Damage != "" })
		mixed := isSet && (!good || backup.WhyMixed(listed) != "")
		switch err := u.restore(ctx, b, mixed); {
		case err == nil && mixed:
			return "restored one by one"
		case err == nil:
			return "restored"
		case b.target != lossy || !isLoss(err):
			u.must(ctx, fmt.Errorf("%s: %w", b.ids, err))
		case !intact && !good:
			return "reported as damaged"
		case losses == u.lossy.losses():
			u.must(ctx, fmt.Errorf("%s was reported good, and nothing has been lost since: %w", b.ids, err))
		}
	}
}

// patiently repeats a call whose time ran out, since it may have waited for its turn behind the other users.
// The faults are held back meanwhile, so a call that runs out of time thrice is stuck.
func patiently(ctx context.Context, call func() error) (err error) {
	for range 3 {
		if err = call(); !errors.Is(err, harness.ErrGaveUp) || ctx.Err() != nil {
			break
		}
	}
	return err
}

func isLoss(err error) bool {
	code := status.Code(err)
	return code == codes.NotFound || code == codes.FailedPrecondition && strings.Contains(err.Error(), "damaged")
}

// restore returns the error of a claim that cannot be made. It ends the user if the claims have other bytes.
func (u *stormUser) restore(ctx context.Context, b keptBackup, mixed bool) error {
	var pods []*harness.Target
	at := b.driver.Node
	for i, id := range b.ids {
		claim := b.claims[i]
		claim.Name, claim.FromSnapshot = harness.NewName("pvc"), id
		untilLost := harness.RetryIf(ctx, func(err error) bool { return b.target != lossy || !isLoss(err) })
		var v *harness.Volume
		err := patiently(ctx, func() (err error) {
			v, err = b.driver.Create(untilLost, claim)
			return err
		})
		if err != nil {
			return err
		}
		pod := v.Target(at, harness.Pod{})
		defer func() {
			u.must(ctx, errors.Join(pod.Unpublish(ctx), v.Unstage(ctx, at), v.Detach(ctx, at), v.Delete(ctx)))
		}()
		u.must(ctx, errors.Join(v.Attach(ctx, at), v.Stage(ctx, at), pod.Publish(ctx)))
		pods = append(pods, pod)
	}
	b.check(pods, mixed)
	u.restored.Add(1)
	return nil
}
