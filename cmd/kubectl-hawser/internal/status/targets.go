package status

import (
	"strings"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// checkTargets gives one problem for each target, with the words of one of the servers that it fails on.
func (s *collector) checkTargets() {
	nodes, example := map[string][]string{}, map[string]string{}
	for _, target := range s.targets {
		if target.Problem != "" {
			nodes[target.Name], example[target.Name] = append(nodes[target.Name], target.Node), target.Problem
		}
	}
	for name, failure := range example {
		s.add("target "+name, "TargetUnreachable", adminapi.TargetCure, "on %s: %s", driverpod.Some(nodes[name]),
			strings.TrimPrefix(failure, `backup target "`+name+`": `))
	}
}
