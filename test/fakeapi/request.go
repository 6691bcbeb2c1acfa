package fakeapi

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Request is a request as the hooks see it.
type Request struct {
	HTTP *http.Request
	// Verb is as in RBAC: get, list, watch, create, update, patch or delete.
	Verb string
	// Name is that of the new object in a create. Before does not see a generated one.
	Resource, Namespace, Name, Subresource string
	Body                                   []byte
	DryRun                                 bool
}

// Key names the request's object, or is the prefix of those that it lists.
func (r Request) Key() string { return path.Join(r.Resource, r.Namespace, r.Name) }

// IsWrite reports whether the request would change an object.
func (r Request) IsWrite() bool { return r.HTTP.Method != http.MethodGet && !r.DryRun }

func (r Request) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: kinds[r.Resource].Group, Resource: r.Resource}
}

var verbs = map[string]string{
	http.MethodGet: "get", http.MethodPost: "create", http.MethodPut: "update", http.MethodPatch: "patch",
	http.MethodDelete: "delete",
}

func parse(request *http.Request) (r Request, err error) {
	r = Request{HTTP: request, Verb: verbs[request.Method]}
	if request.Body != nil {
		defer request.Body.Close()
		if r.Body, err = io.ReadAll(request.Body); err != nil {
			return r, err
		}
	}
	_, rest, _ := strings.Cut(request.URL.Path, "/v1/")
	parts := strings.Split(rest, "/")
	if parts[0] == "namespaces" && len(parts) > 2 {
		r.Namespace, parts = parts[1], parts[2:]
	}
	parts = append(parts, "", "")
	r.Resource, r.Name, r.Subresource = parts[0], parts[1], parts[2]
	var sent struct {
		Metadata struct{ Name string }
		DryRun   []string
		// DeleteOptions is in an eviction.
		DeleteOptions struct{ DryRun []string }
	}
	_ = json.Unmarshal(r.Body, &sent) // a JSON patch is a list, and has neither
	r.Name = cmp.Or(r.Name, sent.Metadata.Name)
	r.DryRun = request.URL.Query().Has("dryRun") || len(sent.DryRun)+len(sent.DeleteOptions.DryRun) > 0
	if request.URL.Query().Get("watch") == "true" {
		r.Verb = "watch"
	} else if r.Verb == "get" && r.Name == "" && r.Resource != "" {
		r.Verb = "list"
	}
	return r, nil
}

// RoundTrip answers a request.
func (s *Server) RoundTrip(request *http.Request) (*http.Response, error) {
	r, err := parse(request)
	if err != nil {
		return nil, err
	}
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if err := request.Context().Err(); err != nil {
		return nil, err
	}
	if s.Before != nil {
		err = s.Before(r)
	}
	reply := httptest.NewRecorder()
	reply.Header().Set("Date", s.Now().UTC().Format(http.TimeFormat))
	reply.Header().Set("Content-Type", runtime.ContentTypeJSON)
	var stream io.ReadCloser
	switch {
	case err != nil:
	case r.Subresource == "proxy" || r.Subresource == "log" || r.Subresource == "eviction":
		request.Body = io.NopCloser(bytes.NewReader(r.Body))
		reply.Header().Del("Content-Type")
		s.Proxy.ServeHTTP(reply, request)
	case r.Verb == "watch":
		stream, err = s.watch(r)
	default:
		err = s.answer(reply, r)
	}
	if refusal, ok := errors.AsType[*apierrors.StatusError](err); ok {
		status := refusal.Status()
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		reply.WriteHeader(int(status.Code))
		err = json.NewEncoder(reply).Encode(status)
	}
	if err != nil {
		return nil, err
	}
	response := reply.Result()
	response.Request = request
	if stream != nil {
		response.Body = stream
	}
	return response, nil
}

func (s *Server) answer(w io.Writer, r Request) error {
	if r.HTTP.URL.Path == "/version" {
		_, err := io.WriteString(w, "{}")
		return err
	}
	if kinds[r.Resource].Empty() {
		s.t.Errorf("fakeapi: unexpected request for %s", r.HTTP.URL)
		return apierrors.NewNotFound(r.groupResource(), r.Name)
	}
	if r.Verb == "list" {
		return s.list(w, r)
	}
	object, err := s.serve(r)
	if err != nil {
		return err
	}
	if r.IsWrite() && s.After != nil {
		r.Name = object.GetName()
		s.After(r)
	}
	return json.NewEncoder(w).Encode(object)
}
