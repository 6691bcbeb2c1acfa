// Package swap replaces objects in a live cluster under their own names, in steps that can be resumed and undone.
package swap

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate/convert"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate/manifest"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

// How the chart marks the ConfigMaps that hold each driver's config.
const (
	configSelector   = "app.kubernetes.io/name=hawser"
	configKey        = "config.yaml"
	driverAnnotation = "csi.hawser.io/driver"
	staticAnnotation = "csi.hawser.io/static"
)

// Cluster is a client for the two API groups that a migration uses. The full clientset would double the program's size.
type Cluster struct {
	core, storage rest.Interface
}

// Connect makes a client. It sends nothing yet.
func Connect(base *rest.Config) (*Cluster, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, storagev1.AddToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	group := func(path string, version schema.GroupVersion) (rest.Interface, error) {
		c := rest.CopyConfig(base)
		c.APIPath, c.GroupVersion = path, &version
		c.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
		c.QPS = -1 // few calls are in flight at once, and the API server has limits of its own
		return rest.RESTClientFor(c)
	}
	core, err := group("/api", corev1.SchemeGroupVersion)
	if err != nil {
		return nil, err
	}
	storage, err := group("/apis", storagev1.SchemeGroupVersion)
	return &Cluster{core, storage}, err
}

// object is a pointer to an API type.
type object[T any] interface {
	*T
	runtime.Object
	metav1.Object
}

func client[T any, P object[T]](api rest.Interface, resource, namespace string) *gentype.Client[P] {
	return gentype.NewClient(resource, api, metav1.ParameterCodec, namespace, func() P { return new(T) })
}

func (c *Cluster) volumes() *gentype.Client[*corev1.PersistentVolume] {
	return client[corev1.PersistentVolume](c.core, "persistentvolumes", "")
}

func (c *Cluster) classes() *gentype.Client[*storagev1.StorageClass] {
	return client[storagev1.StorageClass](c.storage, "storageclasses", "")
}

// each visits the objects of a resource, a page at a time.
func each[T any, P object[T]](
	ctx context.Context, api rest.Interface, resource, namespace, selector string, visit func(P) error,
) error {
	page := func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return api.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).
			SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion).Do(ctx).Get()
	}
	selected := metav1.ListOptions{LabelSelector: selector}
	return pager.New(page).EachListItem(ctx, selected, func(item runtime.Object) error {
		typed, ok := item.(P)
		if !ok {
			return fmt.Errorf("the API server listed a %T among the %s", item, resource)
		}
		return visit(typed)
	})
}

func into[T any](list *[]T) func(*T) error {
	return func(item *T) error {
		*list = append(*list, *item)
		return nil
	}
}

// Objects reads the cluster's volumes, classes, claims and pods.
func (c *Cluster) Objects(ctx context.Context) (*manifest.Objects, error) {
	var o manifest.Objects
	if err := each(ctx, c.core, "persistentvolumes", "", "", into(&o.Volumes)); err != nil {
		return nil, err
	}
	if err := each(ctx, c.storage, "storageclasses", "", "", into(&o.Classes)); err != nil {
		return nil, err
	}
	if err := each(ctx, c.core, "persistentvolumeclaims", "", "", into(&o.Claims)); err != nil {
		return nil, err
	}
	return &o, each(ctx, c.core, "pods", "", "", func(pod *corev1.Pod) error {
		o.Workloads = append(o.Workloads, manifest.Workload{
			Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, Volumes: pod.Spec.Volumes,
		})
		return nil
	})
}

// Installation reads what the installed drivers are set up for.
func (c *Cluster) Installation(ctx context.Context) (convert.Installation, error) {
	installed := convert.Installation{}
	return installed, each(ctx, c.core, "configmaps", "", configSelector, func(m *corev1.ConfigMap) error {
		name, text := m.Annotations[driverAnnotation], m.Data[configKey]
		if name == "" {
			return nil
		}
		if _, twice := installed[name]; twice {
			return fmt.Errorf("the ConfigMap %s/%s is a second config of %s; delete the one that is not in use",
				m.Namespace, m.Name, name)
		}
		driver, err := readDriver(text, m.Annotations[staticAnnotation])
		if err != nil {
			return fmt.Errorf("the ConfigMap %s/%s: %w", m.Namespace, m.Name, err)
		}
		installed[name] = driver
		return nil
	})
}

func readDriver(configText, staticJSON string) (convert.Driver, error) {
	driver := convert.Driver{Stores: map[string]convert.Store{}}
	parsed, err := config.Parse([]byte(configText))
	if err != nil {
		return driver, err
	}
	for name, keys := range parsed.Stores {
		driver.Stores[name] = convert.ReadStore(params.New(keys))
	}
	if staticJSON == "" {
		return driver, nil
	}
	return driver, json.Unmarshal([]byte(staticJSON), &driver.Static)
}

// id tells one cluster from another.
func (c *Cluster) id(ctx context.Context) (string, error) {
	namespaces := client[corev1.Namespace](c.core, "namespaces", "")
	namespace, err := namespaces.Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	return string(namespace.UID), nil
}

// checkUnused fails if a pod uses the volume, or if it is still attached to a node.
func (c *Cluster) checkUnused(ctx context.Context, pv *corev1.PersistentVolume) error {
	if claim := pv.Spec.ClaimRef; claim != nil {
		err := each(ctx, c.core, "pods", claim.Namespace, "", func(pod *corev1.Pod) error {
			if uses(pod, claim.Name) {
				return fmt.Errorf("it is in use by the pod %s/%s; stop that pod, or scale down what makes it, "+
					"and run this again", pod.Namespace, pod.Name)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return each(ctx, c.storage, "volumeattachments", "", "", func(a *storagev1.VolumeAttachment) error {
		if name := a.Spec.Source.PersistentVolumeName; name != nil && *name == pv.Name {
			return fmt.Errorf("it is still attached to the node %s; "+
				"run this again once the VolumeAttachment %s has gone", a.Spec.NodeName, a.Name)
		}
		return nil
	})
}

// uses counts a pod that is pending or terminating, since it may mount the claim or still have it mounted.
func uses(pod *corev1.Pod, claim string) bool {
	if pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return false
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim ||
			v.Ephemeral != nil && pod.Name+"-"+v.Name == claim
	})
}
