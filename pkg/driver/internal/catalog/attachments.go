package catalog

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/fencing"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	// attacherKey is where external-attacher notes the node's id before it calls, so also for an attach that failed.
	attacherKey = "csi.alpha.kubernetes.io/node-id"
	readLimit   = 10 * time.Second
)

// Attachments finds holders in Kubernetes' VolumeAttachments, which every replica of the controller can read.
// It makes its one request by hand, since client-go would double the driver's size.
type Attachments struct {
	Driver string
	// ServiceAccountDir has a pod's token and ca.crt. If it is empty, nothing is read.
	ServiceAccountDir string
}

type volumeAttachment struct {
	Metadata struct{ Annotations map[string]string }
	Status   struct{ AttachmentMetadata map[string]string }
}

// Identities returns those under which Kubernetes had the volume attached to the node.
func (a Attachments) Identities(ctx context.Context, s *Store, id string, node backends.Node) ([]backends.Node, error) {
	if a.ServiceAccountDir == "" || node.Name == "" || !Has[backends.Identifier](s) {
		return nil, nil
	}
	name := fencing.AttachmentName(id, a.Driver, node.Name)
	found, err := a.read(ctx, name)
	if err != nil {
		return nil, fault.Unavailable.Errorf("the VolumeAttachment %s, which says whom to cut off, cannot be read; "+
			"check the controller's service account and its way to the API server: %w", name, err)
	}
	var identities []backends.Node
	tried, given := found.Metadata.Annotations[attacherKey], found.Status.AttachmentMetadata[fencing.NodeIDKey]
	for _, text := range []string{tried, given} {
		if identity, err := ParseNodeID(text); err == nil {
			identities = append(identities, identity)
		}
	}
	return identities, nil
}

// read returns an empty attachment if there is none. The token is read each time, since kubelet rotates it.
func (a Attachments) read(ctx context.Context, name string) (found volumeAttachment, err error) {
	token, tokenErr := bounded.ReadFile(filepath.Join(a.ServiceAccountDir, "token"), 1)
	authority, authorityErr := bounded.ReadFile(filepath.Join(a.ServiceAccountDir, "ca.crt"), 1)
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if err := errors.Join(tokenErr, authorityErr); err != nil {
		return found, err
	} else if host == "" {
		return found, errors.New("KUBERNETES_SERVICE_HOST is not set")
	}
	url := "https://" + net.JoinHostPort(host, port) + "/apis/storage.k8s.io/v1/volumeattachments/" + name
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return found, err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	reply, err := (&http.Client{Transport: transport, Timeout: readLimit}).Do(request)
	if err != nil {
		return found, err
	}
	defer reply.Body.Close()
	if reply.StatusCode == http.StatusNotFound {
		return found, nil
	} else if reply.StatusCode != http.StatusOK {
		return found, fmt.Errorf("the API server answered %s", reply.Status)
	}
	body, err := bounded.Read(reply.Body, 4)
	if err == nil {
		err = json.Unmarshal(body, &found)
	}
	return found, err
}
