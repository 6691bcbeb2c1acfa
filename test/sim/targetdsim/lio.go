package targetdsim

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

const (
	volumeDir = "/var/lib/targetdsim"
	targetDir = "/sys/kernel/config/target/iscsi/" + IQN
	groupDir  = targetDir + "/tpgt_1"
	portalDir = groupDir + "/np/0.0.0.0:3260"
)

// lio configures a guest's iSCSI target through configfs, which starts no program there.
type lio struct{ guest *machine.Machine }

func (v *volume) file() string    { return fmt.Sprintf("%s/%d", volumeDir, v.slot) }
func (v *volume) diskDir() string { return "/sys/kernel/config/target/core/fileio_0/" + v.UUID }
func (v *volume) lunDir() string  { return fmt.Sprintf("%s/lun/lun_%d", groupDir, v.slot) }

func aclDir(initiator string) string { return groupDir + "/acls/" + initiator }
func (e export) dir() string         { return fmt.Sprintf("%s/lun_%d", aclDir(e.Initiator), e.LUN) }

func (l lio) set(file, value string) error { return l.guest.WriteFile(file, []byte(value), 0o600) }

func (l lio) has(path string) bool {
	_, err := l.guest.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// setSize also tells LIO, which keeps its own figure for a file.
func (l lio) setSize(v *volume) error {
	err := l.guest.Truncate(v.file(), v.Size)
	if l.has(v.diskDir()) {
		err = errors.Join(err, l.set(v.diskDir()+"/control", fmt.Sprint("fd_dev_size=", v.Size)))
	}
	return err
}

// copy is not atomic, as a thin snapshot is.
func (l lio) copy(from, to *volume) error {
	_, err := l.guest.Run("cp", "--sparse=always", from.file(), to.file())
	return errors.Join(err, l.guest.Sync(to.file()))
}

func (l lio) addDisk(v *volume) error {
	if l.has(v.diskDir()) {
		return nil
	}
	return errors.Join(
		l.guest.MkdirAll(v.diskDir()),
		l.set(v.diskDir()+"/control", fmt.Sprintf("fd_dev_name=%s,fd_dev_size=%d,fd_buffered_io=1", v.file(), v.Size)),
		l.set(v.diskDir()+"/enable", "1"),
		l.set(v.diskDir()+"/wwn/vpd_unit_serial", v.UUID),
		l.guest.MkdirAll(v.lunDir()),
		l.guest.Symlink(v.diskDir(), v.lunDir()+"/disk"),
	)
}

func (l lio) export(v *volume, e export) error {
	if err := l.addDisk(v); err != nil {
		return err
	}
	return errors.Join(l.guest.MkdirAll(e.dir()), l.guest.Symlink(v.lunDir(), e.dir()+"/lun"))
}

// listen turns authentication off, as targetd does at every export.
func (l lio) listen() error {
	if l.has(portalDir) || !l.has(groupDir) {
		return nil
	}
	return errors.Join(l.set(groupDir+"/attrib/authentication", "0"), l.set(groupDir+"/enable", "1"),
		l.guest.MkdirAll(portalDir))
}

func (l lio) setLogin(initiator string, login login) error {
	const unset = "NULL"
	auth := aclDir(initiator) + "/auth/"
	return errors.Join(
		l.guest.MkdirAll(aclDir(initiator)),
		l.set(auth+"userid", cmp.Or(login.User, unset)),
		l.set(auth+"password", cmp.Or(login.Password, unset)),
		l.set(auth+"userid_mutual", cmp.Or(login.TargetUser, unset)),
		l.set(auth+"password_mutual", cmp.Or(login.TargetPassword, unset)),
	)
}

func (l lio) remove(paths ...string) (err error) {
	for _, path := range paths {
		err = errors.Join(err, l.guest.Remove(path))
	}
	return err
}

func (l lio) unmap(e export) error { return l.remove(e.dir()+"/lun", e.dir()) }
func (l lio) removeDisk(v *volume) error {
	return l.remove(v.lunDir()+"/disk", v.lunDir(), v.diskDir())
}
func (l lio) removeTarget() error { return l.remove(portalDir, groupDir, targetDir) }
