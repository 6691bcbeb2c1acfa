package controller

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/harness"
)

// shop is a cluster with Kubernetes and the namespace shop. As in the chart, only the nodes have the backup target.
type shop struct {
	cluster
	api            *kubernetes
	target, secret string
}

func startShop(t *testing.T) shop {
	s := setup(t, 2)
	api := withKubernetes(t, &s)
	harness.BackupBinary(t)
	target, secret := filepath.Join(harness.Dir(t), "nas"), harness.SecretDir(t, map[string]string{"passphrase": "canary"})
	harness.Must(t, os.Mkdir(target, 0o700))
	for i := range s.Nodes {
		s.Nodes[i].Config = s.Config + fmt.Sprintf("\nbackups: {nas: {path: %s, secretDir: %s}}", target, secret)
	}
	s.Hidden = []string{"canary"}
	c := shop{start(t, s), api, target, secret}
	c.renew("kube-system", "shop")
	api.Set("configmaps/system/hawser-namespaces", "{}")
	return c
}

// renew replaces namespaces, and deletes the claims. With a new kube-system, the cluster is a new one.
func (c shop) renew(namespaces ...string) {
	for _, key := range c.api.Keys("persistentvolumeclaims") {
		c.api.Remove(key)
	}
	for _, name := range namespaces {
		c.create("namespaces/"+name, "")
	}
}

func (c shop) create(key, metadata string) {
	c.api.Remove(key)
	c.api.Set(key, "{metadata: {uid: %s, creationTimestamp: %q, %s}}",
		harness.NewName("uid"), time.Now().Format(time.RFC3339), metadata)
}

// claim makes a claim, and returns what the provisioner would ask for.
func (c shop) claim(name, metadata string) harness.Claim {
	c.create("persistentvolumeclaims/shop/"+name, metadata)
	return harness.Claim{Name: harness.NewName("pvc"), Block: true, Parameters: map[string]string{
		"restoreFrom": " NAS", "csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": name,
	}}
}

func claimName(v *harness.Volume) string { return v.Parameters["csi.storage.k8s.io/pvc/name"] }

func (c shop) bind(claim harness.Claim) *harness.Volume {
	c.t.Helper()
	v := c.Volume(c.t, claim)
	c.api.Set("persistentvolumeclaims/shop/"+claimName(v), "{spec: {volumeName: %s}}", v.Name)
	return v
}

func (c shop) waits(claim harness.Claim, why string) {
	c.t.Helper()
	before := c.volumesOn(c.a)
	harness.WantCode(c.t, second(c.Create(c.once, claim)), codes.Unavailable, why)
	if c.volumesOn(c.a) != before {
		c.t.Errorf("a claim that waits has a volume")
	}
}

// backUp writes the label to the volumes, and backs them up as a set.
func (c shop) backUp(label string, volumes ...*harness.Volume) {
	c.t.Helper()
	for _, v := range volumes {
		target := v.Mount(c.t, c.a)
		target.Write(c.t, label+claimName(v))
		target.Unmount(c.t)
	}
	harness.Must(c.t, flight.Each(volumes, func(_ int, v *harness.Volume) error {
		request := v.MemberRequest("nas", "shop", backup.Membership{Name: label, Members: len(volumes), Node: c.a.Name})
		c.api.Set("volumesnapshots/shop/"+request.Parameters["csi.storage.k8s.io/volumesnapshot/name"],
			"{spec: {source: {persistentVolumeClaimName: %s}}}", claimName(v))
		return second(v.Take(c.t.Context(), request))
	}))
}

func (c shop) wantEvent(claim, reason, text string) {
	c.t.Helper()
	events := fakeapi.List[corev1.Event](c.api.Server, "events/shop")
	if !slices.ContainsFunc(events, func(e *corev1.Event) bool {
		return e.InvolvedObject.Name == claim && e.Reason == reason && strings.Contains(e.Message, text)
	}) {
		c.t.Errorf("no event %s of %s says %q: %v", reason, claim, text, events)
	}
}

func TestANewClustersClaimsFillThemselvesFromOneInstant(t *testing.T) {
	c := startShop(t)
	first := c.claim("data", "")
	first.Size = 2 * c.Setup.Size
	c.waits(first, "kubectl hawser backup confirm nas")
	c.shell(`"$1" confirm --config "$2" nas`, harness.BackupBinary(t), c.a.ConfigFile)
	harness.Eventually(t, func() error { return second(c.Create(c.once, first)) })
	oldData, oldWal := c.bind(first), c.bind(c.claim("wal", ""))
	c.wantEvent("wal", "StartedEmpty", "has no backup of it")
	c.backUp("first", oldData, oldWal)
	c.waits(c.claim("wal", ""), "one instant with data")

	c.renew("kube-system", "shop")
	data := c.bind(c.claim("data", ""))
	if data.Capacity != first.Size || !strings.HasPrefix(data.Context["restoredFrom"], "b1:nas:") {
		t.Errorf("the volume has %d bytes and the attributes %v", data.Capacity, data.Context)
	}
	c.want(data, c.a, "firstdata")

	t.Log("A newer set arrives, and the controller restarts, before the other claim is made.")
	here := fakeapi.List[corev1.Namespace](c.api.Server, "namespaces")
	for _, b := range harness.ListBackups(t, c.a)[:1] { // the old cluster is alive
		c.api.Set("namespaces/kube-system", "{metadata: {uid: %s}}", b.Cluster)
		c.api.Set("namespaces/shop", "{metadata: {uid: %s}}", b.NamespaceUID)
	}
	late := c.claim("wal", "")
	c.backUp("second", oldData, oldWal)
	for _, namespace := range here {
		c.api.Put(namespace)
	}
	c.Controller.Restart(t)
	c.AwaitNodes(t)
	late.Node = c.b
	c.want(c.bind(late), c.b, "firstwal")
	c.wantEvent("wal", "Restored", "one instant of data and wal. It has a newer one")
	if again := c.Volume(t, data.Claim); again.ID != data.ID || again.Context["restoredFrom"] != data.Context["restoredFrom"] {
		t.Errorf("a retry gives %s from %s", again.ID, again.Context["restoredFrom"])
	}
	c.waits(c.claim("wal", ""), "delete that claim too")

	t.Log("The next namespace of the name needs an administrator. Its claims then choose at once.")
	c.renew("shop")
	both := []harness.Claim{c.claim("data", ""), c.claim("wal", "")}
	c.waits(both[0], "kubectl -n system patch configmap hawser-namespaces")
	c.api.Set("configmaps/system/hawser-namespaces", "{data: {shop: %s}}",
		fakeapi.Get[corev1.Namespace](c.api.Server, "namespaces/shop").UID)
	made := make([]*harness.Volume, len(both))
	harness.Must(t, flight.Each(both, func(i int, claim harness.Claim) (err error) {
		made[i], err = c.Create(t.Context(), claim)
		return err
	}))
	c.want(made[0], c.a, "seconddata")
	c.want(made[1], c.a, "secondwal")
}

func TestOnlyAClaimThatNeedsNoBackupIsMadeWhileItsTargetIsWrong(t *testing.T) {
	c := startShop(t)
	old := c.bind(c.claim("data", "annotations: {csi.hawser.io/restore: 'false'}"))
	c.backUp("first", old)
	c.renew("kube-system", "shop")
	for _, mistake := range []struct{ make, undo, why string }{
		{`echo wrong >"$2/passphrase"`, `echo canary >"$2/passphrase"`, "passphrase"},
		{`mv "$1/volumes" "$1/lost"`, `mv "$1/lost" "$1/volumes"`, "cannot be read"},
		{`mv "$1" "$1.away"; mkdir "$1"`, `rmdir "$1"; mv "$1.away" "$1"`, "mount its disk"},
	} {
		c.shell(mistake.make, c.target, c.secret)
		c.waits(c.claim("data", ""), mistake.why)
		c.shell(mistake.undo, c.target, c.secret)
	}
	mistyped := c.claim("data", "")
	mistyped.Parameters["restoreFrom"] = "nsa"
	harness.WantCode(t, second(c.Create(c.once, mistyped)), codes.InvalidArgument, "configured targets: nas")

	c.shell(`mv "$1" "$1.away"`, c.target)
	clone, deleted := c.claim("clone", ""), c.claim("deleted", "")
	clone.FromVolume, deleted.Name = old.ID, "pvc-00000000-0000-0000-0000-000000000000"
	for _, claim := range []harness.Claim{
		c.claim("data", "annotations: {csi.hawser.io/restore: 'false'}"), clone, deleted,
		c.claim("data-move-abcdef", "labels: {app.kubernetes.io/name: hawser-mover}"),
		c.claim("app-0-scratch", "ownerReferences: [{kind: Pod, name: app-0}]"),
	} {
		if v, err := c.Create(c.once, claim); err != nil || v.Context["restoredFrom"] != "" {
			t.Errorf("%v: %v", claim.Parameters, err)
		}
	}
	c.shell(`mv "$1.away" "$1"`, c.target)
	c.want(c.bind(c.claim("data", "")), c.a, "firstdata")
}

// The volumes record no claim, as on targetd and ScaleIO.
func TestAClaimFindsTheBackupOfAVolumeGroupSnapshot(t *testing.T) {
	c := startShop(t)
	group := func(claim string, parameters map[string]string) {
		v := c.Volume(t, harness.Claim{Block: true})
		target := v.Mount(t, c.a)
		target.Write(t, claim)
		target.Unmount(t)
		info, err := c.Controller.GetPluginInfo(t.Context(), &csi.GetPluginInfoRequest{})
		harness.Must(t, err)
		c.api.Set("persistentvolumes/"+v.Name, `{spec: {csi: {driver: %s, volumeHandle: %q},
			claimRef: {namespace: shop, name: %s}}, status: {phase: Bound}}`, info.GetName(), v.ID, claim)
		request := &csi.CreateVolumeGroupSnapshotRequest{Name: claim, SourceVolumeIds: []string{v.ID}, Parameters: parameters}
		harness.Eventually(t, func() error {
			reply, err := c.Controller.CreateVolumeGroupSnapshot(t.Context(), request)
			if !reply.GetGroupSnapshot().GetReadyToUse() {
				return fmt.Errorf("the group is not ready: %w", err)
			}
			return nil
		})
	}
	group("data", map[string]string{"backupTo": "nas", "csi.storage.k8s.io/volumegroupsnapshot/namespace": "shop"})
	group("older", map[string]string{"backupTo": "nas"}) // is recorded as earlier releases did
	c.renew("kube-system", "shop")
	c.want(c.bind(c.claim("data", "")), c.a, "data")
	c.waits(c.claim("older", ""), "names no namespace")
}

func TestAnUnreadableRepositoryHoldsUpOnlyItsOwnNamespace(t *testing.T) {
	c := startShop(t)
	c.backUp("first", c.bind(c.claim("data", "annotations: {csi.hawser.io/restore: 'false'}")))
	c.shell(`"$1" confirm --config "$2" nas`, harness.BackupBinary(t), c.a.ConfigFile)
	c.shell(`find "$1/volumes" -type f ! -name 'hawser.summary*' -delete`, c.target)
	c.renew("kube-system", "shop", "other")
	c.waits(c.claim("data", ""), "cannot be read")
	other := c.claim("data", "")
	other.Parameters["csi.storage.k8s.io/pvc/namespace"] = "other"
	c.create("persistentvolumeclaims/other/data", "")
	harness.Must(t, second(c.Create(c.once, other)))
}
