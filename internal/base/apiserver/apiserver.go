// Package apiserver is the driver's client of the Kubernetes API. client-go would double the driver's size.
package apiserver

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

const (
	readLimit = 10 * time.Second
	maxMiB    = 32
)

// Get decodes the object at path into found, which stays unchanged if the object does not exist.
func Get(ctx context.Context, serviceAccountDir, path string, found any) error {
	if err := call(ctx, serviceAccountDir, http.MethodGet, path, nil, found); !errors.Is(err, errNotFound) {
		return err
	}
	return nil
}

// List yields the objects at path that match a field selector, which may be empty. An error ends the sequence.
func List[T any](ctx context.Context, serviceAccountDir, path, fieldSelector string) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for next, more := "", true; more; more = next != "" {
			var page struct {
				Metadata struct{ Continue string }
				Items    *[]T
			}
			query := url.Values{"limit": {"500"}, "continue": {next}, "fieldSelector": {fieldSelector}}
			err := call(ctx, serviceAccountDir, http.MethodGet, path+"?"+query.Encode(), nil, &page)
			if err != nil || page.Items == nil {
				yield(*new(T), cmp.Or(err, errors.New("the API server's answer is not a list")))
				return
			}
			for _, item := range *page.Items {
				if !yield(item, nil) {
					return
				}
			}
			next = page.Metadata.Continue
		}
	}
}

// Send creates an object with the method POST, or merges a change into one with PATCH.
func Send(ctx context.Context, serviceAccountDir, method, path string, object any) error {
	text, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return call(ctx, serviceAccountDir, method, path, text, &struct{}{})
}

// ErrConflict means that the object has changed since the resourceVersion that a change names.
var ErrConflict = errors.New("the API server answered 409 Conflict")

var errNotFound = errors.New("the API server answered 404 Not Found")

// call reads the pod's token at each call, since kubelet rotates it.
func call(ctx context.Context, serviceAccountDir, method, path string, sent []byte, found any) error {
	token, tokenErr := bounded.ReadFile(filepath.Join(serviceAccountDir, "token"), 1)
	authority, authorityErr := bounded.ReadFile(filepath.Join(serviceAccountDir, "ca.crt"), 1)
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if err := errors.Join(tokenErr, authorityErr); err != nil {
		return err
	} else if host == "" {
		return errors.New("KUBERNETES_SERVICE_HOST is not set")
	}
	address := "https://" + net.JoinHostPort(host, port) + path
	request, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(sent))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	reply, err := (&http.Client{Transport: transport, Timeout: readLimit}).Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	switch reply.StatusCode {
	case http.StatusOK, http.StatusCreated:
	case http.StatusNotFound:
		return errNotFound
	case http.StatusConflict:
		return ErrConflict
	default:
		return fmt.Errorf("the API server answered %s", reply.Status)
	}
	body, err := bounded.Read(reply.Body, maxMiB)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, found)
}
