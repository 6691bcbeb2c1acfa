// Package kube is the Kubernetes client of the operator and the kubectl plugin, and the helpers that both need.
package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	storageclient "k8s.io/client-go/kubernetes/typed/storage/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
)

// Client reaches Kubernetes' own API groups and the snapshot API.
type Client struct {
	kubernetes.Interface
	Snapshots snapshotclient.SnapshotV1Interface
	// Metadata lists objects without their spec and status, which is much faster for custom resources.
	Metadata metadata.Interface

	http *http.Client
}

// NewClient makes a client. It sends nothing yet.
func NewClient(config *rest.Config) (Client, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1 // few calls are in flight at once, and the API server has limits of its own
	config.ContentType = runtime.ContentTypeJSON
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return Client{}, err
	}
	// Protobuf is several times faster to read than JSON, but custom resources do not have it.
	builtIn := rest.CopyConfig(config)
	builtIn.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	clientset, err := kubernetes.NewForConfigAndClient(builtIn, httpClient)
	if err != nil {
		return Client{}, err
	}
	snapshots, err := snapshotclient.NewForConfigAndClient(config, httpClient)
	if err != nil {
		return Client{}, err
	}
	metadataOnly, err := metadata.NewForConfigAndClient(config, httpClient)
	return Client{clientset, snapshots, metadataOnly, httpClient}, err
}

// Pods returns the client for the Pods of a namespace, or of all namespaces.
func (c Client) Pods(namespace string) coreclient.PodInterface { return c.CoreV1().Pods(namespace) }

// Claims returns the client for the PersistentVolumeClaims of a namespace, or of all namespaces.
func (c Client) Claims(namespace string) coreclient.PersistentVolumeClaimInterface {
	return c.CoreV1().PersistentVolumeClaims(namespace)
}

// Volumes returns the client for PersistentVolumes.
func (c Client) Volumes() coreclient.PersistentVolumeInterface { return c.CoreV1().PersistentVolumes() }

// Classes returns the client for StorageClasses.
func (c Client) Classes() storageclient.StorageClassInterface { return c.StorageV1().StorageClasses() }

// Now returns the API server's time, to the second. The API server's clock is the one that dates objects.
func (c Client) Now(ctx context.Context) (time.Time, error) {
	url := c.CoreV1().RESTClient().Get().AbsPath("/version").URL()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url.String(), nil)
	if err != nil {
		return time.Time{}, err
	}
	reply, err := c.http.Do(request)
	if err != nil {
		return time.Time{}, err
	}
	defer reply.Body.Close()
	now, err := http.ParseTime(reply.Header.Get("Date"))
	if err != nil {
		return now, fmt.Errorf("the API server did not tell its time: %w", err)
	}
	return now, nil
}

// LastWarning returns the message of the latest warning event about an object, or "" if there is none.
func (c Client) LastWarning(ctx context.Context, about metav1.Object) (string, error) {
	selected := metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.uid=" + string(about.GetUID())}
	events, err := List[corev1.Event](ctx, c.CoreV1().Events(about.GetNamespace()), selected)
	if len(events) == 0 {
		return "", err
	}
	when := func(e corev1.Event) int64 { return max(e.CreationTimestamp.Unix(), e.LastTimestamp.Unix()) }
	return slices.MaxFunc(events, func(a, b corev1.Event) int { return cmp.Compare(when(a), when(b)) }).Message, err
}

// Obstacle returns ": " and the latest warning about an object, to add to a message about waiting for the object.
// It returns "" if there is no warning, or if the events cannot be read.
func (c Client) Obstacle(ctx context.Context, about metav1.Object) string {
	if warning, _ := c.LastWarning(ctx, about); warning != "" {
		return ": " + warning
	}
	return ""
}
