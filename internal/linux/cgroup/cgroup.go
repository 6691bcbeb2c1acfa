// Package cgroup finds the cgroup that kubelet made for a pod, and limits its I/O through cgroup v2's io.max.
// Package fsfreeze pauses it.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// rootVariable names the host's hierarchy, since a container may see only its own part.
const rootVariable = "HAWSER_CGROUP"

// maxDepth allows for a kubelet whose cgroupRoot is two levels down.
const maxDepth = 3

func root() string { return cmp.Or(os.Getenv(rootVariable), "/sys/fs/cgroup") }

// Group is a cgroup's path from the root of the hierarchy.
type Group string

// Limit applies to reads and to writes separately. Zero is no limit.
type Limit struct {
	IOPS           int64 `json:"iops,omitempty"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
}

var podUID = regexp.MustCompile(`^[0-9a-zA-Z-]{1,64}$`)

// OfPod returns the cgroup that holds all of a pod's containers, and outlasts their restarts.
// It is a fault.NotFound until kubelet has made it.
func OfPod(uid string) (Group, error) {
	if !slices.Contains(strings.Fields(sysfs.Read(root(), "cgroup.controllers")), "io") {
		return "", fault.Precondition.Errorf("%s is not a cgroup v2 with the io controller; "+
			"boot the node with systemd.unified_cgroup_hierarchy=1", root())
	}
	return find(root(), uid)
}

// FreezerOfPod returns the directory through which a pod's cgroup is frozen, under either version of cgroups.
func FreezerOfPod(uid string) (string, error) {
	top := root()
	if _, err := os.Stat(filepath.Join(top, "cgroup.controllers")); err != nil {
		top = filepath.Join(top, "freezer")
	}
	group, err := find(top, uid)
	if err != nil {
		return "", err
	}
	return filepath.Join(top, string(group)), nil
}

func find(top, uid string) (Group, error) {
	if !podUID.MatchString(uid) {
		return "", fault.Invalid.Errorf("%.80q is not a pod's UID", uid)
	}
	for depth := range maxDepth {
		pattern := strings.Repeat("*/", depth) + "*kubepods"
		plain, _ := fs.Glob(os.DirFS(top), pattern) // which fails only for a bad pattern
		systemd, _ := fs.Glob(os.DirFS(top), pattern+".slice")
		for _, dir := range append(plain, systemd...) {
			for _, candidate := range placesIn(dir, uid) {
				if _, err := os.Stat(filepath.Join(top, candidate)); err == nil {
					return Group(candidate), nil
				}
			}
		}
	}
	return "", fault.NotFound.Errorf("kubelet has made no cgroup for the pod %s; it needs cgroupsPerQOS", uid)
}

// placesIn returns a pod's path for each QoS class, in the naming of the cgroup driver that made dir.
func placesIn(dir, uid string) []string {
	name, systemd := strings.CutSuffix(filepath.Base(dir), ".slice")
	if !systemd {
		return []string{dir + "/pod" + uid, dir + "/burstable/pod" + uid, dir + "/besteffort/pod" + uid}
	}
	pod := "-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
	places := []string{filepath.Join(dir, name+pod)}
	for _, class := range []string{name + "-burstable", name + "-besteffort"} {
		places = append(places, filepath.Join(dir, class+".slice", class+pod))
	}
	return places
}

// Set limits the group's I/O on a device, and reads the limit back. The zero Limit lifts it.
func (g Group) Set(device uint64, limit Limit) error {
	switch err := sysfs.Write(g.file(), limit.line(device)); {
	case errors.Is(err, os.ErrNotExist):
		return fault.Precondition.Errorf("%s is missing; the kernel needs CONFIG_BLK_DEV_THROTTLING, "+
			"and the cgroups above it need io in cgroup.subtree_control", g.file())
	case errors.Is(err, unix.ENODEV):
		return fault.Precondition.Errorf("the kernel limits only whole devices, not partitions: %w", err)
	case err != nil:
		return fault.Precondition.Errorf("%w", err)
	case limit != Limit{} && !g.Has(device, limit):
		return fmt.Errorf("%s does not show the limit that it took", g.file())
	}
	return nil
}

// Has reports whether the kernel enforces this limit on the group.
func (g Group) Has(device uint64, limit Limit) bool {
	return slices.Contains(strings.Split(sysfs.Read(g.file()), "\n"), limit.line(device))
}

func (g Group) file() string { return filepath.Join(root(), string(g), "io.max") }

func (l Limit) line(device uint64) string {
	show := func(n int64) string {
		if n == 0 {
			return "max"
		}
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%d:%d rbps=%s wbps=%[3]s riops=%s wiops=%[4]s",
		unix.Major(device), unix.Minor(device), show(l.BytesPerSecond), show(l.IOPS))
}
