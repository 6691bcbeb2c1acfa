//go:build cluster

package cluster

import (
	"regexp"
	"strings"
	"testing"
)

// nodePod gives the start of a kubectl command that runs a program in the local driver's container on a node.
func nodePod(t *testing.T, node string) []string {
	t.Helper()
	name := driverPods(t, ".metadata.name", "--selector=app.kubernetes.io/component=node", "--field-selector=spec.nodeName="+node)[0]
	return []string{"exec", "--namespace=kube-system", name, "--container=local", "--"}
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

func TestAlertsUseMetricsThatTheNodeServes(t *testing.T) {
	ns := hawser(t)
	ns.claim(claim{name: "data", class: "hawser-dirs"})
	ns.start(pod{name: "app", claim: "data", node: "node1"})
	// One metric is there only while a volume is unhealthy.
	onNode(t, "node1", "umount /var/lib/kubelet/pods/"+ns.get("pod/app", ".metadata.uid")+"/volumes/kubernetes.io~csi/*/mount")

	names := regexp.MustCompile(`hawser_\w+`).FindAllString(readFile(t, chart+"/alerts.yaml")+
		readFile(t, chart+"/dashboard.json"), -1)
	if len(names) == 0 {
		t.Fatal("the alerts use no metric")
	}
	metrics := ns.sh("app", "wget -qO- http://10.0.0.1:9820/metrics")
	for _, name := range names {
		if regexp.MustCompile(`^hawser_(failover|backup)_`).MatchString(name) { // their own tests look for these
			continue
		}
		if !regexp.MustCompile(`(?m)^` + name + `[ {]`).MatchString(metrics) {
			t.Errorf("an alert uses %s, which the node does not serve", name)
		}
	}
}
