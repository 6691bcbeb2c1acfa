package mobility

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/sim/portworxsim"
	"github.com/hawser-csi/hawser/test/sim/scaleiosim"
)

// A stormSubject changes its volumes, and returns once a backup of them is ready. In ctx, every failed call is repeated.
type stormSubject func(ctx context.Context, t *testing.T, target string, random *rand.Rand) (stormBackup, error)

// A stormBackup is the backup of a volume, or those of a set.
type stormBackup struct {
	ids []string
	// The driver restores each backup to a claim like its own of these.
	driver *harness.Driver
	claims []harness.Claim
	// check compares the restored volumes. mixed says that the target does not vouch for one instant of them all.
	check  func(restored []*harness.Target, mixed bool)
	remove func(context.Context) error
	// group says that the backups are one instant if they are ready, whatever their records say.
	group bool
}

var (
	onXFS, onExt4 = harness.Claim{}, harness.Claim{Parameters: map[string]string{"store": "ext4"}}
	asDirectory   = harness.Claim{Parameters: directory}
)

// stormKinds make what the storm backs up, before the first fault.
var stormKinds = map[string]func(*testing.T, *storm) stormSubject{
	"image":     func(t *testing.T, s *storm) stormSubject { return mountAll(t, s.local, onXFS).idle(alone) },
	"directory": func(t *testing.T, s *storm) stormSubject { return mountAll(t, s.local, asDirectory).idle(alone) },
	"busy-directory": func(t *testing.T, s *storm) stormSubject {
		return mountAll(t, s.local, asDirectory).counting(t, alone)
	},
	"group": func(t *testing.T, s *storm) stormSubject {
		return mountAll(t, s.local, onXFS, onExt4).counting(t, asGroup)
	},
	"set": func(t *testing.T, s *storm) stormSubject {
		return mountAll(t, s.local, onExt4, asDirectory, onXFS).counting(t, asSet)
	},
	"tight-image": tightImage,
	"raw": func(t *testing.T, s *storm) stormSubject {
		p := mountAll(t, s.local, harness.Claim{Block: true, Size: 16 * harness.MiB, Parameters: onExt4.Parameters})
		writer := harness.StartSequence(t, p.pods[0].Path, slotsAt) // from outside the pod, so that it cannot be paused
		return p.idle(alone).also(func(t *testing.T) func([]*harness.Target, bool) {
			least := writer.Count()
			return func(restored []*harness.Target, _ bool) { writer.WantOneInstant(t, restored[0].Path, least) }
		})
	},
	"portworx": func(t *testing.T, s *storm) stormSubject {
		cluster := portworxsim.Start(t, portworxsim.Options{Dir: subdir(t, "portworx-disks")})
		return onVendor(t, s, "portworx", cluster.AddNode("portworx"), cluster.Volumes, harness.Claim{Size: harness.GiB})
	},
	"scaleio": func(t *testing.T, s *storm) stormSubject {
		array := scaleiosim.Start(t, scaleiosim.Options{Dir: subdir(t, "scaleio-disks"), Version: "4.5"})
		keys := array.AddNode("scaleio")
		keys["secretDir"] = harness.SecretDir(t, array.Secrets())
		return onVendor(t, s, "scaleio", keys, array.Volumes, harness.Claim{Size: 8 * harness.GiB, Block: true})
	},
}

func subdir(t *testing.T, name string) string {
	dir := harness.Dir(t) + "/" + name
	harness.Must(t, os.Mkdir(dir, 0o700))
	return dir
}

func onVendor(
	t *testing.T, s *storm, name string, keys map[string]string, volumes func() []string, claim harness.Claim,
) stormSubject {
	config, err := yaml.Marshal(map[string]any{"cluster": "test", "stores": map[string]any{"far": keys}})
	harness.Must(t, err)
	d := s.deploy(t, name, harness.Setup{Config: string(config), Leftovers: func() ([]string, error) { return volumes(), nil }})
	return mountAll(t, d, claim).idle(alone)
}

// tightImage is in use on a store that has no reflinks, and no room for a copy.
func tightImage(t *testing.T, s *storm) stormSubject {
	claim := harness.Claim{Parameters: map[string]string{"store": "tight"}}
	room, err := s.local.Controller.GetCapacity(t.Context(), &csi.GetCapacityRequest{Parameters: claim.Parameters})
	harness.Must(t, err)
	claim.Size = room.GetAvailableCapacity() / harness.MiB * harness.MiB
	p := mountAll(t, s.local, claim)
	p.claims[0].Parameters = onExt4.Parameters
	const sum = `cksum <"$1/large"`
	want := shell(t, `head -c 1M /dev/urandom >"$1/seed"; for i in $(seq 104); do cat "$1/seed"; done >"$1/large"
		sync -f "$1"; `+sum, p.pods[0].Path)
	if used, _ := strconv.Atoi(shell(t, `df --output=pcent "$1" | tr -dc 0-9`, s.tightDir)); used < 75 {
		t.Fatalf("the image fills only %d%% of its store", used)
	}
	return p.counting(t, alone).also(func(t *testing.T) func([]*harness.Target, bool) {
		return func(restored []*harness.Target, _ bool) {
			if shell(t, sum, restored[0].Path) != want {
				t.Fatal("the large file differs")
			}
		}
	})
}

// also adds a check. It calls before ahead of each backup, and the result on that backup's restored volumes.
func (subject stormSubject) also(before func(*testing.T) func([]*harness.Target, bool)) stormSubject {
	return func(ctx context.Context, t *testing.T, target string, random *rand.Rand) (stormBackup, error) {
		second := before(t)
		b, err := subject(ctx, t, target, random)
		first := b.check
		b.check = func(restored []*harness.Target, mixed bool) {
			first(restored, mixed)
			second(restored, mixed)
		}
		return b, err
	}
}

// stormPod is the volumes of one pod. Each has slots, which are written between backups and compared byte for byte.
type stormPod struct {
	driver *harness.Driver
	cgroup *harness.PodCgroup
	claims []harness.Claim
	pods   []*harness.Target
	models [][]byte
}

// The slots leave the start of a raw volume to another writer.
const slotsAt, slotSize, slots = 4 * harness.MiB, 300 * harness.KiB, 20

func mountAll(t *testing.T, d *harness.Driver, claims ...harness.Claim) *stormPod {
	p := &stormPod{driver: d, cgroup: harness.NewPodCgroup(t, machine.Local), claims: claims}
	for _, claim := range claims {
		v := d.Volume(t, claim)
		harness.Must(t, errors.Join(v.Attach(t.Context(), d.Node), v.Stage(t.Context(), d.Node)))
		pod, model := v.Publish(t, d.Node, p.cgroup.Pod()), make([]byte, slotSize*slots)
		harness.Must(t, machine.Local.WriteAt(pod.DataPath(), slotsAt, model))
		p.pods, p.models = append(p.pods, pod), append(p.models, model)
	}
	return p
}

// A taker backs up a pod's volumes. It returns how to delete the backups, unless they go one by one.
type taker func(
	ctx context.Context, d *harness.Driver, name, target string, volumes []*harness.Volume,
) ([]*csi.Snapshot, func(context.Context) error, error)

func alone(
	ctx context.Context, _ *harness.Driver, name, target string, volumes []*harness.Volume,
) ([]*csi.Snapshot, func(context.Context) error, error) {
	taken, err := volumes[0].BackUp(ctx, name, target)
	return []*csi.Snapshot{taken}, nil, err
}

func asSet(
	ctx context.Context, d *harness.Driver, name, target string, volumes []*harness.Volume,
) ([]*csi.Snapshot, func(context.Context) error, error) {
	taken, err := harness.BackUpSet(ctx, target, backup.Membership{Name: name, Node: d.Node.Name}, volumes...)
	return taken, nil, err
}

func asGroup(
	ctx context.Context, d *harness.Driver, name, target string, volumes []*harness.Volume,
) ([]*csi.Snapshot, func(context.Context) error, error) {
	var ids []string
	for _, v := range volumes {
		ids = append(ids, v.ID)
	}
	group, err := d.BackUpGroup(ctx, name, target, ids...)
	taken := make([]*csi.Snapshot, len(ids))
	for _, member := range group.GetSnapshots() {
		taken[slices.Index(ids, member.GetSourceVolumeId())] = member
	}
	return taken, func(ctx context.Context) error { return d.DeleteGroup(ctx, group) }, err
}

// idle has no writer during its backups.
func (p *stormPod) idle(take taker) stormSubject {
	return func(ctx context.Context, t *testing.T, target string, random *rand.Rand) (stormBackup, error) {
		var volumes []*harness.Volume
		var want []string
		for i, pod := range p.pods {
			offset := random.IntN(slots) * slotSize
			slot := p.models[i][offset:][:slotSize]
			copy(slot, harness.Pattern(harness.NewName("write"), slotSize))
			harness.Must(t, machine.Local.WriteAt(pod.DataPath(), slotsAt+int64(offset), slot))
			volumes, want = append(volumes, pod.Volume), append(want, string(p.models[i]))
		}
		var taken []*csi.Snapshot
		var removeGroup func(context.Context) error
		name := harness.NewName("backup")
		err := patiently(ctx, func() (err error) {
			taken, removeGroup, err = take(ctx, p.driver, name, target, volumes)
			return err
		})
		b := stormBackup{ids: idsOf(taken), driver: p.driver, claims: p.claims, remove: removeGroup}
		if b.group = removeGroup != nil; !b.group {
			b.remove = func(ctx context.Context) error {
				return flight.Each(b.ids, func(_ int, id string) error { return p.driver.DeleteSnapshot(ctx, id) })
			}
		}
		b.check = func(restored []*harness.Target, _ bool) {
			for i, pod := range restored {
				if got, err := machine.Local.ReadAt(pod.DataPath(), slotsAt, slotSize*slots); string(got) != want[i] {
					t.Fatalf("%s %s; error %v", b.ids[i], wrongPages(string(got), want[i]), err)
				}
			}
		}
		return b, err
	}
}

// counting has a process in the pod that never stops writing to all of the volumes.
func (p *stormPod) counting(t *testing.T, take taker) stormSubject {
	paths := func(pods []*harness.Target) (dirs []string) {
		for _, pod := range pods {
			dirs = append(dirs, pod.Path)
		}
		return dirs
	}
	p.cgroup.StartCounting(t, paths(p.pods)...)
	// The writer leaves most of the processors to the backups. A child of it may have ended.
	shell(t, `renice -n 10 -p $(cat "$1/container/cgroup.procs") || :`, p.cgroup.Dir)
	return p.idle(take).also(func(t *testing.T) func([]*harness.Target, bool) {
		least := harness.Count(t, machine.Local, p.pods[len(p.pods)-1].Path)
		return func(restored []*harness.Target, mixed bool) {
			together := len(restored)
			if mixed {
				together = 1
			}
			for dirs := range slices.Chunk(paths(restored), together) {
				if n := harness.WantOneCount(t, machine.Local, dirs...); n < least {
					t.Fatalf("the writer had counted to %d before the backup, which has %d", least, n)
				}
			}
		}
	})
}

func wrongPages(got, want string) string {
	const page = 4 * harness.KiB
	var wrong, zeros []int
	for i := range min(len(got), len(want)) / page {
		if found := got[i*page:][:page]; found == want[i*page:][:page] {
			continue
		} else if strings.Trim(found, "\x00") == "" {
			zeros = append(zeros, i)
		} else {
			wrong = append(wrong, i)
		}
	}
	return fmt.Sprintf("has lost the pages %v and has other data in %v", zeros, wrong)
}
