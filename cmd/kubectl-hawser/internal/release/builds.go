package release

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Build is the pods of one component that have the same image. A component has two while it is upgraded.
type Build struct {
	Component, Image, Version string
	Pods                      int
}

func (b Build) String() string {
	return fmt.Sprintf("%s: %s (image %s, pods: %d)", b.Component, b.Version, b.Image, b.Pods)
}

// Builds asks one pod of each build for its version, since the chart can be given any image.
func (r Release) Builds(ctx context.Context, exec Executor) (builds []Build) {
	servers := map[Build][]driverpod.Server{}
	for i, pod := range r.Pods {
		container := pod.Spec.Containers[0]
		key := Build{Component: pod.Labels[wellknown.ComponentLabel], Image: container.Image}
		servers[key] = append(servers[key], driverpod.Server{Pod: &r.Pods[i], Container: container})
	}
	byName := func(a, b Build) int { return cmp.Compare(a.String(), b.String()) }
	for _, build := range slices.SortedFunc(maps.Keys(servers), byName) {
		all := servers[build]
		s := all[max(0, slices.IndexFunc(all, driverpod.Server.Running))]
		var said strings.Builder
		if err := exec(ctx, s, nil, &said, "hawser", "version"); err != nil {
			build.Version = s.Pod.Labels["app.kubernetes.io/version"] + " by its chart, since no pod could be asked"
		} else {
			build.Version = strings.TrimSpace(strings.TrimPrefix(said.String(), "hawser "))
		}
		build.Pods = len(all)
		builds = append(builds, build)
	}
	return builds
}
