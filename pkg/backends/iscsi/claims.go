package iscsi

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// claimVersion begins a claim's file, before the WWID.
const claimVersion = "v1 "

// claims is the directory that lists the volumes using one LUN through one path, each with the WWID that it found
// there. There can be several: two PersistentVolumes may name one LUN, and a target may give a LUN's number to another
// volume while the first is still staged. The kernel's disk goes with the last claim, and claims are void once it has
// gone.
type claims string

func (i *initiator) claims(p path, number int) claims {
	return claims(filepath.Join(i.env.Dir, p.Session+"."+strconv.Itoa(number)))
}

func (c claims) claimants() []string {
	entries, _ := os.ReadDir(string(c))
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func (c claims) heldBesides(claimant string) bool {
	return slices.ContainsFunc(c.claimants(), func(name string) bool { return name != claimant })
}

// contradict reports whether a volume found another disk than this one.
func (c claims) contradict(wwid string) bool {
	return slices.ContainsFunc(c.claimants(), func(name string) bool {
		text, _ := os.ReadFile(filepath.Join(string(c), name))
		found, written := strings.CutPrefix(strings.TrimSpace(string(text)), claimVersion)
		return written && found != wwid
	})
}

// add need not sync, since no disk outlasts a power cut.
func (c claims) add(claimant, wwid string) error {
	if err := os.MkdirAll(string(c), 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(string(c), claimant), []byte(claimVersion+wwid), 0o600)
}

func (c claims) remove(claimant string) error {
	if !c.heldBesides(claimant) {
		return c.clear()
	}
	return statefile.Remove(filepath.Join(string(c), claimant))
}

func (c claims) clear() error { return os.RemoveAll(string(c)) }
