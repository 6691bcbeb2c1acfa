package mounter

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// procVariable names the host's /proc, since a container's own shows none of the node's other processes.
const procVariable = "HAWSER_PROC"

const maxUsersShown = 3

// describeUsers names the processes that keep the filesystem with this device number alive. It is for errors only.
func describeUsers(dev uint64) string {
	processes, _ := filepath.Glob(cmp.Or(os.Getenv(procVariable), "/proc") + "/[0-9]*")
	var users []string
	namespaces := map[string]bool{}
	for _, process := range processes {
		use := openIn(process, dev)
		if namespace, _ := os.Readlink(process + "/ns/mnt"); use == "" && !namespaces[namespace] {
			namespaces[namespace] = true
			use = mountedIn(process, dev)
		}
		if use != "" {
			users = append(users,
				fmt.Sprintf("process %s (%s) %s", filepath.Base(process), sysfs.Read(process, "comm"), use))
		}
		if len(users) == maxUsersShown {
			break
		}
	}
	return strings.Join(users, ", ")
}

func openIn(process string, dev uint64) string {
	files, _ := filepath.Glob(process + "/fd/*")
	for _, file := range append(files, process+"/cwd") {
		if identity, err := Identify(file); err == nil && identity.Dev == dev {
			name, _ := os.Readlink(file)
			return fmt.Sprintf("has %.200q open", name)
		}
	}
	return ""
}

func mountedIn(process string, dev uint64) string {
	file, err := os.Open(process + "/mountinfo")
	if err != nil {
		return ""
	}
	defer file.Close()
	table, _ := mountinfo.GetMountsFromReader(file, nil)
	for _, entry := range table {
		if unix.Mkdev(uint32(entry.Major), uint32(entry.Minor)) == dev {
			return fmt.Sprintf("has it mounted at %.200q", entry.Mountpoint)
		}
	}
	return ""
}

// MountOf returns a mount of the filesystem on device, or on a mapping above it, if there is one.
// It reads the whole mount table.
func MountOf(device string) (string, error) {
	id, err := IdentifyDevice(device)
	if err != nil {
		return "", err
	}
	numbers := []string{sysfs.Read(id.sysfs(), "dev")}
	holders, _ := filepath.Glob(id.sysfs() + "/holders/*")
	for _, holder := range holders {
		numbers = append(numbers, sysfs.Read(holder, "dev"))
	}
	table, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		found := m.Root == "/" && slices.Contains(numbers, fmt.Sprintf("%d:%d", m.Major, m.Minor))
		return !found, found
	})
	if len(table) == 0 {
		return "", err
	}
	return table[0].Mountpoint, nil
}
