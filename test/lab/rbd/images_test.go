//go:build lab

package rbd_test

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func snapshot(t *testing.T, v *harness.Volume) string {
	t.Helper()
	taken, err := v.Snapshot(t.Context(), "")
	harness.Must(t, err)
	return taken.GetSnapshotId()
}

// Twenty generations are more than the kernel's sixteen parents.
func TestLongChainOfCopiesCanBeMapped(t *testing.T) {
	d := harness.Start(t, newPlace(t).setup(t, 1))
	first := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	first.Write(t, "heirloom")
	first.Unmount(t)
	v := first.Volume
	for generation := range 20 {
		claim := harness.Claim{Block: true, FromVolume: v.ID}
		if generation%5 == 0 {
			claim = harness.Claim{Block: true, FromSnapshot: snapshot(t, v)}
		}
		next := d.Volume(t, claim)
		harness.Must(t, v.Delete(t.Context()))
		v = next
	}
	v.Mount(t, d.Node).Want(t, "heirloom")
}

func TestExistingImage(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t, 1))
	admin(t, `rbd create --size 32M "$1"; rbd snap create "$1@theirs"`, p.spec("legacy"))
	v := d.Static("v1:ceph:legacy", nil, harness.Claim{Block: true})
	harness.Must(t, v.Attach(t.Context(), d.Node))

	// The host's own mapping is neither shared nor removed.
	device := harness.Shell(t, d.Node.Machine, `rbd map "$1"`, p.spec("legacy"))
	harness.Must(t, d.Node.Machine.WriteAt(device, 0, harness.Pattern("before Hawser", 64*harness.KiB)))
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.FailedPrecondition, device)
	harness.Shell(t, d.Node.Machine, `rbd unmap "$1"`, device)

	target := v.Mount(t, d.Node)
	target.Want(t, "before Hawser")
	requests, err := d.Node.Machine.Glob("/sys/bus/rbd/devices/*/config_info")
	harness.Must(t, err)
	if stat, err := d.Node.Machine.Stat(requests[0]); err != nil || stat.Mode&0o077 != 0 {
		t.Errorf("the kernel shows the key with mode %o, error %v", stat.Mode, err)
	}
	snapshot(t, v)
	_, err = v.Expand(t.Context(), 64*harness.MiB)
	harness.Must(t, errors.Join(err, target.Expand(t.Context(), 64*harness.MiB)))
	target.Write(t, "after growth")
	target.Unmount(t)

	harness.WantCode(t, v.Delete(t.Context()), codes.FailedPrecondition, "theirs")
	admin(t, `rbd snap rm "$1@theirs"`, p.spec("legacy"))
	harness.Must(t, v.Delete(t.Context()))
}

// A pool with no namespace and a data pool, reached by name and with the second protocol, with a keyring in secretDir.
func TestStoreKeysCapacityAndListing(t *testing.T) {
	setup, secretDir := newPlace(t).setup(t, 1), filepath.Join("/lab", harness.NewName("secret"))
	const quota = 200 * harness.MiB
	keyring := admin(t, `ceph osd pool create data 1; rbd pool init data
		ceph osd pool set-quota data max_bytes "$1" >&2
		ceph auth get-or-create client.split mon 'profile rbd' osd 'profile rbd pool=rbd, profile rbd pool=data'`,
		fmt.Sprint(quota))
	harness.Must(t, errors.Join(os.Mkdir(secretDir, 0o700), os.WriteFile(secretDir+"/keyring", []byte(keyring), 0o600)))
	setup.Secrets = nil
	setup.Config = config(fmt.Sprintf(`monitors: ["%s:3300"], user: client.split, dataPool: data, secretDir: %s`,
		lab.Name, secretDir))
	d := harness.Start(t, setup)

	harness.Eventually(t, func() error {
		reply, err := d.Controller.GetCapacity(t.Context(), &csi.GetCapacityRequest{})
		if free := reply.GetAvailableCapacity(); err == nil && (free > quota || free < quota/2) {
			return fmt.Errorf("%d bytes are available under a quota of %d", free, quota)
		}
		return err
	})
	target := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	target.Write(t, "elsewhere")
	if objects := admin(t, "rados --pool data ls"); !strings.Contains(objects, "rbd_data.") {
		t.Errorf("the data pool holds only %q", objects)
	}

	id := snapshot(t, target.Volume)
	admin(t, "rbd create --size 1M foreign")
	volumes, err := d.Controller.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
	if entries := volumes.GetEntries(); len(entries) != 1 || entries[0].GetVolume().GetVolumeId() != target.Volume.ID {
		t.Errorf("listed %v, error %v", entries, err)
	}
	snapshots, err := d.Controller.ListSnapshots(t.Context(), &csi.ListSnapshotsRequest{})
	if entries := snapshots.GetEntries(); len(entries) != 1 || entries[0].GetSnapshot().GetSnapshotId() != id {
		t.Errorf("listed %v, error %v", entries, err)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	p := newPlace(t)
	const strangersKey = "AQBvaBFZAAAAABAA9VHgwCg3rWn8fMaX8KL01A=="
	adminKey := admin(t, "ceph auth get-key client.admin")
	for name, c := range map[string]struct {
		keys, key string
		code      codes.Code
		text      string
	}{
		"no key":       {"", "", codes.Unauthenticated, "secretDir"},
		"wrong key":    {"", strangersKey, codes.Unauthenticated, "client.admin"},
		"too few caps": {"user: " + p.name, p.key, codes.Unauthenticated, "caps"},
		"no pool":      {"pool: typo", adminKey, codes.FailedPrecondition, "typo"},
		"no namespace": {"namespace: typo", adminKey, codes.FailedPrecondition, "typo"},
	} {
		t.Run(name, func(t *testing.T) {
			d := harness.Start(t, harness.Setup{
				Config: config("monitors: [" + lab.IP + "], " + c.keys), Secrets: map[string]string{"key": c.key},
			})
			_, err := d.Create(t.Context(), harness.Claim{})
			harness.WantCode(t, err, c.code, c.text)
			// An OK here would leak the volume.
			harness.WantCode(t, d.Static("v1:ceph:image", nil, harness.Claim{}).Delete(t.Context()), c.code, c.text)
		})
	}
	t.Run("no data pool", func(t *testing.T) {
		d := harness.Start(t, harness.Setup{
			Config: config("dataPool: typo, monitors: [" + lab.IP + "]"), Secrets: map[string]string{"key": adminKey},
		})
		_, err := d.Create(t.Context(), harness.Claim{})
		harness.WantCode(t, err, codes.FailedPrecondition, "typo")
	})
}

// A killed `rbd clone` can leave an image that has no parent, and looks like a finished, empty volume.
func TestHalfMadeCopyIsMadeAgain(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t))
	source := d.Volume(t, harness.Claim{})
	admin(t, `rbd bench --io-type write --io-total 64K --io-pattern rand "$1"`, p.spec(imageOf(source.ID)))
	sum := func(v *harness.Volume) string {
		return admin(t, `rbd export --no-progress "$1" - | cksum`, p.spec(imageOf(v.ID)))
	}
	claim := harness.Claim{Name: "copy", FromVolume: source.ID}
	copied := d.Volume(t, claim)
	for _, remains := range []string{
		`rbd create --size 32M "$1"`,
		`rbd create --size 32M "$1"; id=$(rbd info "$1" | sed -n 's/.*\bid: //p')
		rados --pool rbd --namespace "$2" rm "rbd_header.$id"`,
	} {
		harness.Must(t, copied.Delete(t.Context()))
		admin(t, remains, p.spec(imageOf(copied.ID)), p.name)
		if sum(d.Volume(t, claim)) != sum(source) {
			t.Errorf("after %s: the copy differs from its source", remains)
		}
	}
}

// addSnapshotUnannounced does what `rbd snap create` has done just before it tells the image's clients.
const addSnapshotUnannounced = `
import rados, rbd, struct, sys
namespace, image, name = sys.argv[1:]
with rados.Rados(conffile="") as cluster, cluster.open_ioctx("rbd") as pool:
    pool.set_namespace(namespace)
    with rbd.Image(pool, image, read_only=True) as opened:
        header = "rbd_header." + opened.id()
    pool.execute(header, "rbd", "snapshot_add",
        struct.pack("<I", len(name)) + name.encode() + struct.pack("<Q", pool.create_self_managed_snap()))
`

// A node that has not heard of a snapshot writes into it.
func TestSnapshotOfAKilledCallIsTakenAgain(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t, 1))
	v := d.Volume(t, harness.Claim{Block: true})
	target := v.Mount(t, d.Node)
	target.Write(t, "first")
	snapshot, err := v.Snapshot(t.Context(), "nightly")
	harness.Must(t, err)
	id := snapshot.GetSnapshotId()
	harness.Must(t, d.DeleteSnapshot(t.Context(), id))
	admin(t, `python3 -c "$@"`, addSnapshotUnannounced, p.name, imageOf(v.ID), strings.TrimPrefix(id, "s1:ceph:"))

	_, err = v.Snapshot(t.Context(), "nightly")
	harness.Must(t, err)
	target.Write(t, "second")
	d.Volume(t, harness.Claim{Block: true, FromSnapshot: id}).Mount(t, d.Node).Want(t, "first")
}

// The removal of a last clone goes on to its deleted ancestors, which takes long if they are large.
func TestKilledDeleteLeavesNoAncestor(t *testing.T) {
	p := newPlace(t)
	d := harness.Start(t, p.setup(t))
	replaceWithClone := func(parent *harness.Volume) *harness.Volume {
		clone := d.Volume(t, harness.Claim{FromVolume: parent.ID, Size: parent.Capacity})
		harness.Must(t, parent.Delete(t.Context()))
		return clone
	}
	oldest := d.Volume(t, harness.Claim{Size: 100 * harness.GiB})
	header := admin(t, `rados -p rbd -N "$1" ls | grep rbd_header`, p.name)
	last := replaceWithClone(replaceWithClone(oldest))
	needed, byHand := d.Volume(t, harness.Claim{}), d.Volume(t, harness.Claim{})
	replaceWithClone(needed)
	admin(t, `rbd trash mv "$1"`, p.spec(imageOf(byHand.ID)))

	admin(t, `rbd rm --no-progress "$1" &
		while rados -p rbd -N "$2" listomapkeys "$3" | grep -q ^snapshot_; do :; done
		kill -KILL $!`, p.spec(imageOf(last.ID)), p.name, header)
	// Until its watch has expired.
	harness.Must(t, last.Delete(harness.RetryIf(t.Context(), func(error) bool { return true })))

	got := strings.Fields(admin(t, `rbd trash ls --all "$1" | cut -d' ' -f2`, "rbd/"+p.name))
	if want := []string{imageOf(needed.ID), imageOf(byHand.ID)}; !slices.Equal(slices.Sorted(slices.Values(got)),
		slices.Sorted(slices.Values(want))) {
		t.Fatalf("the trash holds %q, want %q", got, want)
	}
	admin(t, `rbd trash restore "$1/$(rbd trash ls "$1" | grep "$2" | cut -d' ' -f1)"`, "rbd/"+p.name,
		imageOf(byHand.ID))
}

// Zeroing what a clone had only from its parent is a change too, also once the volume is deleted.
func TestChangedBlocksOfDeletedClone(t *testing.T) {
	d := harness.Start(t, newPlace(t).setup(t, 1))
	source := d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node)
	const object = 4 * harness.MiB
	for _, offset := range []int64{0, object, 3*object - 64*harness.KiB} {
		harness.Must(t, d.Node.Machine.WriteAt(source.Path, offset, harness.Pattern("inherited", 64*harness.KiB)))
	}
	clone := d.Volume(t, harness.Claim{Block: true, FromVolume: source.Volume.ID}).Mount(t, d.Node)
	base := snapshot(t, clone.Volume)
	harness.Shell(t, d.Node.Machine, `blkdiscard --force --zeroout --offset 4M --length 8M "$1"`, clone.Path)
	harness.Must(t, d.Node.Machine.WriteAt(clone.Path, 4*harness.KiB, []byte("changed")))
	next := snapshot(t, clone.Volume)
	clone.Unmount(t)
	harness.Must(t, clone.Volume.Delete(t.Context()))
	restored := d.Volume(t, harness.Claim{Block: true, FromSnapshot: next}).Mount(t, d.Node)

	stream, err := d.Controller.GetMetadataDelta(t.Context(), &csi.GetMetadataDeltaRequest{
		BaseSnapshotId: base, TargetSnapshotId: next, Secrets: d.Setup.Secrets,
	})
	harness.Must(t, err)
	backup, err := d.Node.Machine.ReadAt(source.Path, 0, 3*object)
	harness.Must(t, err)
	for {
		message, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		harness.Must(t, err)
		for _, block := range message.GetBlockMetadata() {
			data, err := d.Node.Machine.ReadAt(restored.Path, block.GetByteOffset(), int(block.GetSizeBytes()))
			harness.Must(t, err)
			copy(backup[block.GetByteOffset():], data)
		}
	}
	harness.WantData(t, d.Node.Machine, restored.Path, 0, backup)

	stream, err = d.Controller.GetMetadataDelta(t.Context(), &csi.GetMetadataDeltaRequest{
		BaseSnapshotId: next, TargetSnapshotId: base, Secrets: d.Setup.Secrets,
	})
	harness.Must(t, err)
	_, err = stream.Recv()
	harness.WantCode(t, err, codes.InvalidArgument)
}

func TestListingPassesOverAHalfRemovedImage(t *testing.T) {
	p := newPlace(t)
	setup := p.setup(t)
	setup.Secrets, setup.Config = nil, p.configWithKey(t, p.key)
	d := harness.Start(t, setup)
	kept := d.Volume(t, harness.Claim{})
	admin(t, `rbd create --size 1M "$1"; rados -p rbd -N "$2" rm rbd_id.zzz`, p.spec("zzz"), p.name)
	defer admin(t, `rbd rm --no-progress "$1"`, p.spec("zzz"))
	listed, err := d.Controller.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
	if entries := listed.GetEntries(); len(entries) != 1 || entries[0].GetVolume().GetVolumeId() != kept.ID {
		t.Errorf("got %v, error %v", listed, err)
	}
}

// Ceph 19.2.6 and 20.2.4 make keys of type 2 by default, which older programs quote as they refuse them.
func TestKeyOfALaterCephIsExplained(t *testing.T) {
	p := newPlace(t)
	key := base64.StdEncoding.EncodeToString(append([]byte{2, 0, 1, 2, 3, 4, 0, 0, 0, 0, 32, 0},
		harness.Pattern("key", 32)...))
	setup := p.setup(t)
	setup.Secrets, setup.Hidden, setup.Config = nil, []string{key}, p.configWithKey(t, "[client.a]\n\tkey = "+key)
	_, err := harness.Start(t, setup).Create(harness.Once(t.Context()), harness.Claim{})
	harness.WantCode(t, err, codes.Unauthenticated, "--key-type aes")
}

// The files keep their names, since Debian's depmod could not index them under others.
func TestGzippedModulesAreLoaded(t *testing.T) {
	d := harness.Start(t, newPlace(t).setup(t, 1))
	harness.Shell(t, d.Node.Machine, `modprobe -r rbd libceph
		for file in $(modinfo -n rbd libceph); do gzip -1 -k "$file"; mount --bind "$file.gz" "$file"; done
		! modprobe rbd`)
	defer harness.Shell(t, d.Node.Machine,
		`for file in $(modinfo -n rbd libceph); do umount "$file"; rm "$file.gz"; done`)
	d.Volume(t, harness.Claim{Block: true}).Mount(t, d.Node).Write(t, "mapped")
}
