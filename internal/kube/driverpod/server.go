// Package driverpod finds the servers in the chart's pods, and explains why a controller does not reach its nodes.
// `kubectl hawser status` and the chart's test share it, so that both name the same causes and cures.
package driverpod

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Component is the value of a pod's wellknown.ComponentLabel.
type Component string

// The components that run servers.
const (
	Node       Component = "node"
	Controller Component = "controller"
)

// Has reports whether a pod belongs to the component.
func (c Component) Has(pod *corev1.Pod) bool {
	return pod.Labels[wellknown.ComponentLabel] == string(c)
}

// containers holds the name of each driver's container.
var containers = map[string]string{wellknown.LocalDriver: "local", wellknown.NetworkDriver: "network"}

// Server is a driver's container in one pod.
type Server struct {
	Driver    string
	Pod       *corev1.Pod
	Container corev1.Container
}

// Servers returns the servers of some drivers in the pods of a component.
func Servers(pods []corev1.Pod, component Component, drivers ...string) (servers []Server) {
	for _, driver := range drivers {
		for i, pod := range pods {
			at := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool {
				return c.Name == containers[driver]
			})
			if at >= 0 && component.Has(&pods[i]) {
				servers = append(servers, Server{driver, &pods[i], pod.Spec.Containers[at]})
			}
		}
	}
	return servers
}

// Running returns those of the Servers that are running.
func Running(pods []corev1.Pod, component Component, drivers ...string) []Server {
	return slices.DeleteFunc(Servers(pods, component, drivers...), func(s Server) bool { return !s.Running() })
}

// Node returns the name of the server's node.
func (s Server) Node() string { return s.Pod.Spec.NodeName }

func (s Server) String() string { return s.Pod.Name + " on " + cmp.Or(s.Node(), "no node") }

// Running reports whether the server's container has started, on a node that still answers.
func (s Server) Running() bool {
	running := slices.ContainsFunc(s.Pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool {
		return c.Name == s.Container.Name && c.State.Running != nil
	})
	// Kubernetes marks the pods of a lost node as not ready, and leaves the rest of their status as it was.
	is := func(kind corev1.PodConditionType) bool {
		return slices.ContainsFunc(s.Pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == kind && c.Status == corev1.ConditionTrue
		})
	}
	return running && (is(corev1.PodReady) || !is(corev1.ContainersReady))
}

// WhyNotReady returns "" for a pod that is ready.
func WhyNotReady(pod *corev1.Pod) string {
	why := "it is " + string(pod.Status.Phase)
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue {
			why = ""
		} else if c.Status != corev1.ConditionTrue && why != "" {
			why = cmp.Or(c.Message, "it is not ready, and its node may be lost")
		}
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if last := c.LastTerminationState.Terminated; c.State.Waiting != nil && last != nil {
			why = "its container " + c.Name + " keeps ending: " + strings.TrimSpace(last.Message)
		}
	}
	return why
}

// SeeLogs is the cure for a pod whose trouble has no better one.
func SeeLogs(pod *corev1.Pod) string {
	return "see kubectl -n " + pod.Namespace + " describe pod " + pod.Name +
		", and kubectl -n " + pod.Namespace + " logs --all-containers " + pod.Name
}
