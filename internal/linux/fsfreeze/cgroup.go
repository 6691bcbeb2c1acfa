package fsfreeze

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Cgroup is the directory of a pod's cgroup, in cgroup v2 or in the freezer hierarchy of cgroup v1.
type Cgroup string

// freezer has the files and words of one version of cgroups.
type freezer struct {
	// control takes the words freeze and thaw.
	control, freeze, thaw string
	// requested holds 1 while this very cgroup is to be frozen, whatever those above and below it are.
	requested string
	// state has the line stopped once every task has stopped.
	state, stopped string
}

var (
	freezerV1 = freezer{"freezer.state", "FROZEN", "THAWED", "freezer.self_freezing", "freezer.state", "FROZEN"}
	freezerV2 = freezer{"cgroup.freeze", "1", "0", "cgroup.freeze", "cgroup.events", "frozen 1"}
)

func (c Cgroup) freezer() freezer {
	if _, err := os.Stat(c.file(freezerV1.control)); err == nil {
		return freezerV1
	}
	return freezerV2
}

func (c Cgroup) file(name string) string { return filepath.Join(string(c), name) }

func (c Cgroup) shows(name, line string) bool {
	text, _ := os.ReadFile(c.file(name))
	return slices.Contains(strings.Split(string(text), "\n"), line)
}

// Frozen reports whether the cgroup has been told to freeze. From then on its tasks run no more of their programs.
func (c Cgroup) Frozen() bool { return c.shows(c.freezer().requested, "1") }

// Stopped reports whether the tasks of a frozen cgroup have also left the system calls that they were in.
func (c Cgroup) Stopped() bool {
	f := c.freezer()
	return c.shows(f.state, f.stopped)
}

func (c Cgroup) control(word string) error {
	file, err := os.OpenFile(c.file(c.freezer().control), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(word)
	return errors.Join(err, file.Close())
}

// thaw returns false if the cgroup was not frozen, or has gone with its pod.
func (c Cgroup) thaw() (bool, error) {
	if _, err := os.Stat(filepath.Dir(string(c))); err != nil {
		return false, errors.Join(ErrNoCgroups, err)
	}
	frozen := c.Frozen()
	return frozen, ignoreMissing(c.control(c.freezer().thaw))
}

// ErrNoCgroups means that this process does not see the cgroups in which the driver found a pod.
var ErrNoCgroups = errors.New("the node's cgroups are not mounted where the driver has them")

// PodPause keeps a pod's cgroup frozen.
//
// Pauses of one pod overlap when two of its volumes are copied, perhaps by two drivers. Each pause holds a shared lock
// on the cgroup's directory, which tells their freeze from anyone else's, and tells the last of them to thaw.
type PodPause struct {
	cgroup   Cgroup
	deadline time.Time
	// hold and share are nil if someone else has frozen the cgroup, and will thaw it.
	hold  *Hold
	share *os.File
}

// PausePod marks and freezes a cgroup. The caller must call End by the deadline.
func PausePod(stateDir string, c Cgroup, deadline time.Time) (*PodPause, error) {
	p, began := &PodPause{cgroup: c, deadline: deadline}, time.Now()
	share, err := os.Open(string(c))
	if err != nil {
		return nil, err
	}
	if c.Frozen() && !lockedByAnother(share) {
		return p, share.Close()
	}
	if p.hold, err = mark(stateDir, cgroupHeader, string(c)); err != nil {
		return nil, errors.Join(err, share.Close())
	}
	if p.share, err = share, lock(share, 1); err == nil {
		err = c.control(c.freezer().freeze)
	}
	if err != nil {
		_, endErr := p.End()
		return nil, errors.Join(err, endErr)
	}
	p.hold.prompt = time.Since(began) < Patience
	return p, nil
}

// End reports whether the cgroup has stayed frozen until now. It thaws the cgroup, unless another pause still needs it.
// Then the cgroup is thawed at this pause's deadline at the latest, so that no chain of pauses outlasts the first.
func (p *PodPause) End() (lasted bool, err error) {
	lasted = p.cgroup.Frozen()
	if p.hold == nil {
		return lasted, nil
	}
	lasted = lasted && !p.hold.Revoked()
	unlock(p.share)
	if !lockedByAnother(p.share) {
		return lasted, p.thaw()
	}
	go func() {
		for lockedByAnother(p.share) && time.Now().Before(p.deadline) {
			time.Sleep(time.Millisecond)
		}
		_ = p.thaw() // the watchdog reports a failure
	}()
	return lasted, nil
}

// thaw leaves the mark to the watchdog if it fails.
func (p *PodPause) thaw() error {
	defer p.share.Close()
	if p.hold.Revoked() && p.hold.prompt { // any freeze that the cgroup has now is someone else's
		return p.hold.Forget()
	}
	if _, err := p.cgroup.thaw(); err != nil {
		return errors.Join(err, p.hold.unlock())
	}
	return p.hold.Forget()
}
