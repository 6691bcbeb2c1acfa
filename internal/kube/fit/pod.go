package fit

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelpers "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"
)

// checkPod applies the scheduler's filters. The others are all the pods that have a node.
func (c *Cluster) checkPod(pod *corev1.Pod, node *corev1.Node, others []*corev1.Pod) error {
	if pod.Spec.NodeName != "" && pod.Spec.NodeName != node.Name {
		return fmt.Errorf("the template of the pod %s names the node %s", pod.Name, pod.Spec.NodeName)
	} else if !admits(pod, node) {
		return fmt.Errorf("the nodeSelector or node affinity of the pod %s excludes it", pod.Name)
	}
	var neighbours []*corev1.Pod
	for _, other := range others {
		if other.Spec.NodeName == node.Name {
			neighbours = append(neighbours, other)
		}
	}
	if err := cmp.Or(checkTaints(pod, node), checkRequests(pod, node, neighbours), checkPorts(pod, neighbours)); err != nil {
		return err
	}
	return cmp.Or(c.checkAffinity(pod, node, others), c.checkSpread(pod, node, others))
}

func admits(pod *corev1.Pod, node *corev1.Node) bool {
	matches, err := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
	return matches && err == nil
}

func checkTaints(pod *corev1.Pod, node *corev1.Node) error {
	taints := slices.Clone(node.Spec.Taints)
	if node.Spec.Unschedulable {
		taints = append(taints, corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
	}
	binding := func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }
	taint, found := scheduling.FindMatchingUntoleratedTaint(logr.Discard(), taints, pod.Spec.Tolerations, binding, true)
	switch {
	case !found:
		return nil
	case taint.Key == corev1.TaintNodeUnschedulable:
		return errors.New("it is cordoned, until kubectl uncordon " + node.Name)
	}
	return errors.New("it has the taint " + taint.ToString())
}

func requestsOf(pod *corev1.Pod) corev1.ResourceList {
	requests := resourcehelpers.PodRequests(pod, resourcehelpers.PodResourcesOptions{})
	requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return requests
}

func checkRequests(pod *corev1.Pod, node *corev1.Node, neighbours []*corev1.Pod) error {
	wanted := requestsOf(pod)
	maps.DeleteFunc(wanted, func(_ corev1.ResourceName, amount resource.Quantity) bool { return amount.IsZero() })
	for _, other := range neighbours {
		for name, amount := range requestsOf(other) {
			if sum, asked := wanted[name]; asked {
				sum.Add(amount)
				wanted[name] = sum
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if sum := wanted[name]; sum.Cmp(node.Status.Allocatable[name]) > 0 {
			return fmt.Errorf("it has too little %s left for the pod %s", name, pod.Name)
		}
	}
	return nil
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for _, container := range pod.Spec.Containers {
		ports = append(ports, container.Ports...)
	}
	return slices.DeleteFunc(ports, func(port corev1.ContainerPort) bool { return port.HostPort == 0 })
}

func checkPorts(pod *corev1.Pod, neighbours []*corev1.Pod) error {
	for _, port := range hostPorts(pod) {
		clashes := func(used corev1.ContainerPort) bool {
			everywhere := cmp.Or(used.HostIP, "0.0.0.0") == "0.0.0.0" || cmp.Or(port.HostIP, "0.0.0.0") == "0.0.0.0"
			return used.HostPort == port.HostPort && used.Protocol == port.Protocol &&
				(everywhere || used.HostIP == port.HostIP)
		}
		if slices.ContainsFunc(neighbours, func(p *corev1.Pod) bool { return slices.ContainsFunc(hostPorts(p), clashes) }) {
			return fmt.Errorf("its port %d, which the pod %s needs, is in use", port.HostPort, pod.Name)
		}
	}
	return nil
}

// requiredTerms returns a pod's required affinity and anti-affinity to other pods.
func requiredTerms(pod *corev1.Pod) (near, apart []corev1.PodAffinityTerm) {
	affinity := ptr.Deref(pod.Spec.Affinity, corev1.Affinity{})
	return ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution,
		ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution
}

// concerns reports whether a term of the pod owner is about the pod other.
func (c *Cluster) concerns(term corev1.PodAffinityTerm, owner, other *corev1.Pod) bool {
	inScope := other.Namespace == owner.Namespace
	if len(term.Namespaces) > 0 || term.NamespaceSelector != nil {
		inScope = slices.Contains(term.Namespaces, other.Namespace) ||
			c.selects(term.NamespaceSelector, c.namespaces[other.Namespace])
	}
	return inScope && c.selects(term.LabelSelector, other.Labels)
}

// together reports whether a pod is in a node's topology domain.
func (c *Cluster) together(key string, node *corev1.Node, pod *corev1.Pod) bool {
	domain, found := node.Labels[key]
	theirs, foundTheirs := cmp.Or(c.Node(pod.Spec.NodeName), &corev1.Node{}).Labels[key]
	return found && foundTheirs && domain == theirs
}

func (c *Cluster) checkAffinity(pod *corev1.Pod, node *corev1.Node, others []*corev1.Pod) error {
	near, apart := requiredTerms(pod)
	wanted := func(other *corev1.Pod) bool {
		return len(near) > 0 &&
			!slices.ContainsFunc(near, func(term corev1.PodAffinityTerm) bool { return !c.concerns(term, pod, other) })
	}
	var companions []*corev1.Pod
	for _, other := range others {
		repels := func(from, to *corev1.Pod) func(corev1.PodAffinityTerm) bool {
			return func(term corev1.PodAffinityTerm) bool {
				return c.concerns(term, from, to) && c.together(term.TopologyKey, node, other)
			}
		}
		_, theirs := requiredTerms(other)
		if slices.ContainsFunc(apart, repels(pod, other)) || slices.ContainsFunc(theirs, repels(other, pod)) {
			return fmt.Errorf("anti-affinity keeps the pod %s from the pod %s", pod.Name, other.Name)
		} else if wanted(other) {
			companions = append(companions, other)
		}
	}
	first := len(companions) == 0 && wanted(pod) // the first of some pods that attract each other may go anywhere
	for _, term := range near {
		_, labelled := node.Labels[term.TopologyKey]
		beside := func(other *corev1.Pod) bool { return c.together(term.TopologyKey, node, other) }
		if !labelled || !first && !slices.ContainsFunc(companions, beside) {
			return fmt.Errorf("the pod affinity of the pod %s excludes it", pod.Name)
		}
	}
	return nil
}

func (c *Cluster) checkSpread(pod *corev1.Pod, node *corev1.Node, others []*corev1.Pod) error {
	rules := slices.DeleteFunc(slices.Clone(pod.Spec.TopologySpreadConstraints),
		func(rule corev1.TopologySpreadConstraint) bool { return rule.WhenUnsatisfiable != corev1.DoNotSchedule })
	for _, rule := range rules {
		counted := func(other *corev1.Pod) bool {
			differs := func(key string) bool { return pod.Labels[key] != "" && pod.Labels[key] != other.Labels[key] }
			return other.Namespace == pod.Namespace && c.selects(rule.LabelSelector, other.Labels) &&
				!slices.ContainsFunc(rule.MatchLabelKeys, differs)
		}
		domains, counts := c.domains(pod, rule, rules), map[string]int32{}
		for _, domain := range domains {
			counts[domain] = 0
		}
		for _, other := range others {
			if domain, found := domains[other.Spec.NodeName]; found && other.DeletionTimestamp == nil && counted(other) {
				counts[domain]++
			}
		}
		domain, found := domains[node.Name]
		skew := counts[domain]
		if counted(pod) {
			skew++
		}
		if found && len(counts) >= int(ptr.Deref(rule.MinDomains, 1)) {
			skew -= slices.Min(slices.Collect(maps.Values(counts)))
		}
		if !found || skew > rule.MaxSkew {
			return fmt.Errorf("the topology spread of the pod %s over %s excludes it", pod.Name, rule.TopologyKey)
		}
	}
	return nil
}

// domains maps each node that counts for one of a pod's spread constraints to its topology domain.
func (c *Cluster) domains(
	pod *corev1.Pod, rule corev1.TopologySpreadConstraint, all []corev1.TopologySpreadConstraint,
) map[string]string {
	const honor, ignore = corev1.NodeInclusionPolicyHonor, corev1.NodeInclusionPolicyIgnore
	domains := map[string]string{}
	for _, node := range c.nodes {
		lacks := func(rule corev1.TopologySpreadConstraint) bool {
			_, found := node.Labels[rule.TopologyKey]
			return !found
		}
		if !slices.ContainsFunc(all, lacks) && (ptr.Deref(rule.NodeAffinityPolicy, honor) == ignore || admits(pod, node)) &&
			(ptr.Deref(rule.NodeTaintsPolicy, ignore) == ignore || checkTaints(pod, node) == nil) {
			domains[node.Name] = node.Labels[rule.TopologyKey]
		}
	}
	return domains
}
