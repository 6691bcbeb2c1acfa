// Package devmapper finds device-mapper devices without udev.
package devmapper

import (
	"path/filepath"

	"github.com/hawser-csi/hawser/internal/linux/sysfs"
)

// NoUdev in its environment keeps a program from waiting for udev, whose answer cannot reach a pod.
const NoUdev = "DM_DISABLE_UDEV=1"

// Device is the kernel's name for a mapping, such as dm-3.
type Device string

// All returns every mapping that has a table.
func All() []Device {
	dirs, _ := filepath.Glob("/sys/block/dm-*")
	devices := make([]Device, len(dirs))
	for i, dir := range dirs {
		devices[i] = Device(filepath.Base(dir))
	}
	return devices
}

// Named returns the mapping with this name, or "".
func Named(name string) Device { return find("dm/name", name) }

// WithUUID returns the mapping with this UUID, or "".
func WithUUID(uuid string) Device { return find("dm/uuid", uuid) }

func find(attribute, value string) Device {
	for _, device := range All() {
		if device.Attribute(attribute) == value {
			return device
		}
	}
	return ""
}

// Path returns the device's node.
func (d Device) Path() string { return "/dev/" + string(d) }

// Attribute returns the text of a file in the device's sysfs directory, or "" if the device has gone.
func (d Device) Attribute(name string) string { return sysfs.Read("/sys/block", string(d), name) }

// Live reports whether the device exists and its first table has taken effect.
func (d Device) Live() bool { return d != "" && d.Attribute("size") != "0" }

// Suspended reports whether the device is holding back its I/O.
func (d Device) Suspended() bool { return d.Attribute("dm/suspended") == "1" }
