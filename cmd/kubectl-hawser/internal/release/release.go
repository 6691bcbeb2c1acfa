// Package release finds the pods of the Hawser that is installed in a cluster, and runs commands in them.
package release

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

// The drivers' names.
const (
	LocalDriver   = "local.csi.hawser.io"
	NetworkDriver = "csi.hawser.io"
)

// The chart's labels.
const (
	NameLabel      = "app.kubernetes.io/name"
	ComponentLabel = "app.kubernetes.io/component"
)

// IsDriver reports whether a driver's name is one of Hawser's.
func IsDriver(name string) bool { return containers[name] != "" }

// namespaceKey is on each CSIDriver. Labels alone would not do, since any tenant can give a pod those.
const namespaceKey = "csi.hawser.io/namespace"

// containers holds the name of each driver's container.
var containers = map[string]string{LocalDriver: "local", NetworkDriver: "network"}

// Release is what is installed.
type Release struct {
	Namespace string
	Drivers   []string
	Pods      []corev1.Pod
}

// Server is a driver's container in one pod.
type Server struct {
	Driver    string
	Pod       *corev1.Pod
	Container corev1.Container
}

// Find reads the release.
func Find(ctx context.Context, api kube.API) (r Release, err error) {
	for _, name := range []string{LocalDriver, NetworkDriver} {
		driver, err := kube.In[storagev1.CSIDriver](api.Storage, "csidrivers", "").Find(ctx, name)
		if err != nil {
			return r, err
		} else if driver != nil && driver.Annotations[namespaceKey] != "" {
			r.Namespace, r.Drivers = driver.Annotations[namespaceKey], append(r.Drivers, name)
		}
	}
	if r.Namespace == "" {
		return r, errors.New("this cluster has no Hawser, or an older one than this plugin; " +
			"install or upgrade the chart")
	}
	r.Pods, err = api.Pods(r.Namespace).List(ctx, metav1.ListOptions{
		LabelSelector: NameLabel + "=hawser," + ComponentLabel + " in (node,controller,failover,backups)",
	})
	return r, err
}

// Servers returns those of a component: "node" or "controller".
func (r Release) Servers(component string) (servers []Server) {
	for _, driver := range r.Drivers {
		for i, pod := range r.Pods {
			at := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool {
				return c.Name == containers[driver]
			})
			if at >= 0 && pod.Labels[ComponentLabel] == component {
				servers = append(servers, Server{driver, &r.Pods[i], pod.Spec.Containers[at]})
			}
		}
	}
	return servers
}
