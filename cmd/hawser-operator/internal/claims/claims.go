// Package claims serves the metrics that only Kubernetes can give: which claim a volume is bound to, and which claims
// are on a lost node.
package claims

import (
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// Prometheus sets the labels "namespace" and "node" to where this program runs.
var (
	infoMetric = prometheus.NewDesc("hawser_claim_info",
		"1 for each claim that is bound to a volume of Hawser's, with the label that the servers give that volume.",
		[]string{"claim_namespace", "claim", "volume"}, nil)
	lostMetric = prometheus.NewDesc("hawser_claim_node_lost",
		"1 for each claim whose local volume is on a node that is deleted or not ready.",
		[]string{"claim_namespace", "claim", "lost_node"}, nil)
)

type collector struct {
	nodes   *informer.Cache[*corev1.Node]
	volumes *informer.Cache[*corev1.PersistentVolume]
}

// NewCollector returns a collector that reads these caches.
func NewCollector(
	nodes *informer.Cache[*corev1.Node], volumes *informer.Cache[*corev1.PersistentVolume],
) prometheus.Collector {
	return collector{nodes, volumes}
}

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- infoMetric
	out <- lostMetric
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	if !c.nodes.HasSynced() { // every node would seem deleted
		return
	}
	nodes, seen := kube.IndexNodes(c.nodes.List()), map[[2]string]bool{}
	for _, pv := range c.volumes.List() {
		ref := pv.Spec.ClaimRef
		// While a claim is made again, two volumes can be bound to its name. A repeated series would fail the scrape.
		if pv.Spec.CSI == nil || ref == nil || pv.Status.Phase != corev1.VolumeBound ||
			seen[[2]string{ref.Namespace, ref.Name}] {
			continue
		}
		seen[[2]string{ref.Namespace, ref.Name}] = true
		show := func(metric *prometheus.Desc, label string) {
			out <- prometheus.MustNewConstMetric(metric, prometheus.GaugeValue, 1, ref.Namespace, ref.Name, label)
		}
		show(infoMetric, adminapi.VolumeLabel(pv.Spec.CSI.VolumeHandle))
		if home := nodes.HomeOf(pv); home.Lost() {
			show(lostMetric, home.Name)
		}
	}
}
