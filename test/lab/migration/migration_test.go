//go:build lab

// Package migration_test stages, from converted PersistentVolumes, storage that was filled without Hawser.
package migration_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/migration"
)

func TestMain(m *testing.M) { lab.Main(m, "./cmd/kubectl-hawser") }

func fill(t *testing.T, dir string) string {
	t.Helper()
	harness.Must(t, os.MkdirAll(dir, 0o755))
	for name, text := range migration.Files {
		harness.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return dir
}

// filledDisk makes a file that holds an ext4 filesystem with the files.
func filledDisk(t *testing.T) string {
	t.Helper()
	disk := filepath.Join(t.TempDir(), "disk")
	harness.Shell(t, machine.Local, `mkfs.ext4 -q -d "$1" "$2" 32M`, fill(t, t.TempDir()), disk)
	return disk
}

func start(t *testing.T, v migration.Volume, hidden ...string) *harness.Driver {
	t.Helper()
	return harness.Start(t, harness.Setup{
		Config: v.Config(t, nil), Controller: &harness.Host{}, Nodes: []harness.Host{lab.Node(t, 1).Host()}, Hidden: hidden,
	})
}

// TestRBD has an image and two users as the in-tree provisioner left them: layering is its only feature.
func TestRBD(t *testing.T) {
	const image = "kubernetes-dynamic-pvc-5b1e"
	lab.Ceph.Start(t)
	harness.Shell(t, machine.Local, `rbd import --no-progress --image-feature layering "$1" "$2"`, filledDisk(t), image)
	admin := harness.Shell(t, machine.Local, "ceph-authtool --print-key /lab/ceph/keyring")
	user := harness.Shell(t, machine.Local, "ceph auth get-or-create-key client.kube mon 'allow r' osd 'allow class-read object_prefix rbd_children, allow rwx pool=rbd'")

	v := migration.Convert(t, migration.PV("ReadWriteOnce, ReadOnlyMany", fmt.Sprintf(`storageClassName: ceph
  rbd: {monitors: [%[1]s], image: %[2]s, user: kube, secretRef: {name: user}}
---
kind: StorageClass
metadata: {name: ceph}
provisioner: kubernetes.io/rbd
parameters: {monitors: %[1]s, adminSecretName: admin, userId: kube, userSecretName: user}`, lab.IP, image),
	), migration.Secrets{"default/admin": {"key": admin}, "shop/user": {"key": user}})
	d := start(t, v, admin, user)
	v.WantIntact(t, d)
	v.Grow(t, d, 64*harness.MiB)
	v.Delete(t, d)
	if left := harness.Shell(t, machine.Local, "rbd ls; rbd trash ls"); left != "" {
		t.Errorf("the pool still has %q", left)
	}
}

func TestLUN(t *testing.T) {
	const iqn, password = "iqn.2000-01.test.lab:old", "chap-canary-1234"
	lab.TGT.Start(t)
	harness.Shell(t, machine.Local, `
		tgtadm --mode target --op new --tid 1 --targetname "$1"
		tgtadm --mode logicalunit --op new --tid 1 --lun 3 --backing-store "$2"
		tgtadm --mode account --op new --user kube --password "$3"
		tgtadm --mode account --op bind --tid 1 --user kube
		tgtadm --mode target --op bind --tid 1 --initiator-address ALL`, iqn, filledDisk(t), password)
	t.Cleanup(func() {
		harness.Shell(t, machine.Local, "tgtadm --mode target --op delete --force --tid 1; tgtadm --mode account --op delete --user kube")
	})

	v := migration.Convert(t, migration.PV("ReadWriteOnce",
		// The plugin logged in although the Secret has no keys for discovery.
		fmt.Sprintf("iscsi: {targetPortal: %s, iqn: %q, lun: 3, secretRef: {name: chap}, "+
			"chapAuthDiscovery: true, chapAuthSession: true}", lab.IP, iqn),
	), migration.Secrets{"shop/chap": {"node.session.auth.username": "kube", "node.session.auth.password": password}})
	d := start(t, v, password)
	v.Delete(t, d) // which must leave existing storage alone
	v.WantIntact(t, d)
}

func TestExport(t *testing.T) {
	lab.NFS.Start(t)
	fill(t, lab.NFSDir+"/old share")

	v := migration.Convert(t, migration.PV("ReadOnlyMany, ReadWriteMany",
		fmt.Sprintf("mountOptions: [nfsvers=4.1]\n  nfs: {server: %s, path: %s/old share}", lab.Name, lab.NFSExport)), nil)
	d := start(t, v)
	v.Delete(t, d) // which must leave existing storage alone
	v.WantIntact(t, d)
}
