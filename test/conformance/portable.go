package conformance

import (
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

// The names of the local store and of the backup target that a Portable backend is given.
const spareStore, backupTarget = "spare", "vault"

// addPlaces restarts the server that makes the volumes with places for data to go, on its own machine.
// A controller that leaves that to a node gets the new store, and no backup target.
func (r rig) addPlaces(t *testing.T, d *harness.Driver) {
	t.Helper()
	harness.BackupBinary(t)
	server := keeper(d)
	config := parseConfig(t, server)
	if len(config.Stores) == 0 {
		config.Stores = map[string]keys{"local": {"backend": "local", "path": filepath.Join(server.StateDir, "local")}}
	}
	d.Setup.Parameters = with(d.Setup.Parameters, "store", slices.Collect(maps.Keys(config.Stores))[0])
	config.addSecretDirs(t, server, d.Setup.Secrets) // a copy's source gets no secrets from the request
	spare, target := filepath.Join(server.Dir, spareStore), filepath.Join(server.Dir, backupTarget)
	harness.Must(t, server.Machine.MkdirAll(target))
	ownSpare := filepath.Join(harness.Dir(t), harness.Folder, spareStore)
	config.Stores[spareStore] = keys{"backend": "local", "path": ownSpare}
	d.Setup.Config = config.String() // for the controller that an upgrade adds
	if server != d.Controller {
		d.Controller.Config = config.String()
		d.Controller.Restart(t)
	}
	config.Backups = map[string]keys{backupTarget: {
		"path": target, "secretDir": writeSecret(t, server, "vault-secret", map[string]string{"passphrase": passphrase}),
	}}
	server.Config = config.String()
	server.Restart(t)
	d.AwaitNodes(t)
	onBackend := d.Setup.Leftovers
	d.Setup.Leftovers = func() ([]string, error) {
		left, err := server.Machine.Glob(spare + "/.hawser/*/*")
		if len(left) > 0 || err != nil || onBackend == nil {
			return left, err
		}
		return onBackend()
	}
}

// inSpare turns a claim into one for the spare store.
func (r rig) inSpare(d *harness.Driver, claim harness.Claim) harness.Claim {
	claim.Parameters = map[string]string{}
	for key := range d.Setup.Parameters {
		if key != "encrypted" {
			claim.Parameters[key] = ""
		}
	}
	claim.Parameters["store"] = spareStore
	if !r.has(OwnFilesystem) && !r.has(RawBlock) {
		claim.Parameters["layout"] = "directory"
	}
	return claim
}

func leavesItsStoreAndReturns(t *testing.T, r rig) {
	d := r.start(t)
	r.addPlaces(t, d)
	source := r.mount(t, d, "then")
	r.claim.FromSnapshot = snapshot(t, source.Volume)
	source.Write(t, "now")
	away := d.Volume(t, r.inSpare(d, r.claim))
	r.claim.FromSnapshot, r.claim.Size = "", 2*d.Setup.Size
	back := r.clone(t, d, away).Mount(t, d.Node)
	back.Want(t, "then")
	r.wantSize(t, back, r.claim.Size)
}

func backupsOutliveTheirVolumeAndEachOther(t *testing.T, r rig) {
	d := r.start(t)
	r.addPlaces(t, d)
	source := r.mount(t, d, "first")
	const rest = 3*harness.MiB + 5000 // which the second backup can take from the first
	harness.Must(t, d.Node.Machine.WriteAt(source.DataPath(), rest, harness.Pattern("rest", 9000)))
	first, err := source.Volume.BackUp(t.Context(), "first", backupTarget)
	harness.Must(t, err)
	source.Write(t, "second")
	second, err := source.Volume.BackUp(t.Context(), "second", backupTarget)
	harness.Must(t, err)
	source.Write(t, "third")
	for name, id := range map[string]string{"first": first.GetSnapshotId(), "second": second.GetSnapshotId()} {
		again, err := source.Volume.BackUp(t.Context(), name, backupTarget)
		if err != nil || again.GetSnapshotId() != id {
			t.Errorf("asked again, the %s backup is %s and not %s: %v", name, again.GetSnapshotId(), id, err)
		}
	}
	source.Unmount(t)
	harness.Must(t, source.Volume.Delete(t.Context()))
	d.WantNoLeftovers(t)

	harness.Must(t, d.DeleteSnapshot(t.Context(), first.GetSnapshotId()))
	restored := r.restore(t, d, second.GetSnapshotId()).Mount(t, d.Node)
	restored.Want(t, "second")
	harness.WantData(t, d.Node.Machine, restored.DataPath(), rest, harness.Pattern("rest", 9000))
}

func claimsFillThemselves(t *testing.T, r rig) {
	d := r.start(t)
	r.addPlaces(t, d)
	named := func(claim string) map[string]string {
		return map[string]string{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": claim}
	}
	r.claim.Parameters, r.claim.Size = named("data"), 2*d.Setup.Size
	source := r.mount(t, d, "kept")
	request := source.Volume.SnapshotRequest("", backupTarget)
	if r.has(NamesOnly) { // as a controller does that can read Kubernetes
		subject, _ := json.Marshal(backup.Subject{Namespace: "shop", Claim: "data"})
		request.Parameters[backup.SubjectKey] = string(subject)
	}
	_, err := source.Volume.Take(t.Context(), request)
	harness.Must(t, err)
	source.Unmount(t)
	harness.Must(t, source.Volume.Delete(t.Context()))

	r.claim.Parameters, r.claim.Size = with(named("data"), "restoreFrom", backupTarget), d.Setup.Size
	filled := d.Volume(t, r.claim)
	again, err := harness.Retry(t.Context(), d.Controller.CreateVolume, filled.CreateRequest())
	if err != nil || again.GetVolume().GetVolumeId() != filled.ID || filled.Capacity != source.Volume.Capacity {
		t.Errorf("%s has %d bytes, want %d; a retry gives %v, %v", filled.ID, filled.Capacity, source.Volume.Capacity, again, err)
	}
	target := filled.Mount(t, d.Node)
	target.Want(t, "kept")
	r.wantSize(t, target, 2*d.Setup.Size)

	r.claim.Parameters = with(named("other"), "restoreFrom", backupTarget)
	if empty := r.mount(t, d, "new").Volume; empty.Context["restoredFrom"] != "" || empty.Capacity >= filled.Capacity {
		t.Errorf("a claim with no backup has %d bytes, and the attributes %v", empty.Capacity, empty.Context)
	}
}

// takesOverBackups hands over a release's repository, and any snapshot that it kept as the next backup's base.
func takesOverBackups(t *testing.T, r rig) {
	d := r.start(t)
	r.addPlaces(t, d)
	source := r.mount(t, d, "old")
	old, err := source.Volume.BackUp(t.Context(), "old", backupTarget)
	harness.Must(t, err)

	d.Upgrade(t)
	source.Write(t, "new")
	later, err := source.Volume.BackUp(t.Context(), "new", backupTarget)
	harness.Must(t, err)
	source.Unmount(t)
	harness.Must(t, source.Volume.Delete(t.Context()))
	d.WantNoLeftovers(t)

	r.restore(t, d, old.GetSnapshotId()).Mount(t, d.Node).Want(t, "old")
	harness.Must(t, d.DeleteSnapshot(t.Context(), old.GetSnapshotId()))
	r.restore(t, d, later.GetSnapshotId()).Mount(t, d.Node).Want(t, "new")
}

type keys map[string]any

type configFile struct {
	Cluster     string          `json:"cluster,omitempty"`
	Stores      map[string]keys `json:"stores"`
	Backups     map[string]keys `json:"backups,omitempty"`
	KeyServices map[string]keys `json:"keyServices,omitempty"`
}

func parseConfig(t *testing.T, server *harness.Server) (config configFile) {
	t.Helper()
	harness.Must(t, yaml.UnmarshalStrict([]byte(server.Config), &config))
	return config
}

func (c configFile) String() string {
	text, _ := yaml.Marshal(c) // it came from YAML
	return string(text)
}

func (c configFile) addSecretDirs(t *testing.T, server *harness.Server, secret map[string]string) {
	t.Helper()
	for _, store := range c.Stores {
		if store["secretDir"] == nil && len(secret) > 0 {
			store["secretDir"] = writeSecret(t, server, "secrets", secret)
		}
	}
}

func writeSecret(t *testing.T, server *harness.Server, name string, secret map[string]string) (dir string) {
	t.Helper()
	dir = filepath.Join(server.Dir, name)
	harness.Must(t, server.Machine.MkdirAll(dir))
	for key, value := range secret {
		harness.Must(t, server.Machine.WriteFile(filepath.Join(dir, key), []byte(value), 0o600))
	}
	harness.Must(t, server.Machine.Sync(dir)) // kubelet would write it again after a power cut
	return dir
}
