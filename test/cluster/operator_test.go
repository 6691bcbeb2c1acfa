//go:build cluster

package cluster

import (
	"slices"
	"strings"
	"testing"
)

// nodePod gives the start of a kubectl command that runs a program in the local driver's container on a node.
func nodePod(t *testing.T, node string) []string {
	t.Helper()
	name := driverPods(t, ".metadata.name", "--selector=app.kubernetes.io/component=node", "--field-selector=spec.nodeName="+node)[0]
	return []string{"exec", "--namespace=kube-system", name, "--container=local", "--"}
}

func TestANodeHasNoTokenAndItsAccountNoRights(t *testing.T) {
	hawser(t)
	name := driverPods(t, ".metadata.name", onNode1...)[0]
	volumes := "/var/lib/kubelet/pods/" + system(t).get("pod/"+name, ".metadata.uid") + "/volumes"
	expect(t, "the tokens among the pod's volumes", onNode(t, "node1", "find "+volumes+" -name token"), "")

	rights := func(account string) string {
		lines := system(t).kubectl("auth", "can-i", "--list", "--as=system:serviceaccount:kube-system:"+account)
		return strings.Join(slices.Sorted(strings.SplitSeq(lines, "\n")), "\n")
	}
	expect(t, "the rights", rights(system(t).get("pod/"+name, ".spec.serviceAccountName")), rights("nobody"))
}

func TestTroubleshootingCommandsWorkInThePod(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data"})
	ns.start(pod{name: "app", claim: "data", node: "node2"})
	handle, exec := ns.get(ns.volume("data"), ".spec.csi.volumeHandle"), nodePod(t, "node2")

	if out := kubectl(t, append(exec, "hawser", "volumes", "--state-dir", "/var/lib/hawser/local.csi.hawser.io")...); !strings.Contains(out, handle) {
		t.Errorf("hawser volumes does not show %s:\n%s", handle, out)
	}
	kubectl(t, append(exec, "hawser", "check", "--config", "/etc/hawser/config/config.yaml", "--store", "local")...)
}
