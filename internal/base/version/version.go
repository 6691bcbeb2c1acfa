// Package version names the build.
package version

import "runtime/debug"

// release is set by the linker: -X github.com/hawser-csi/hawser/internal/base/version.release=v1.2.3
var release string

// String returns the release, else the module's version as Go recorded it, else "devel".
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
