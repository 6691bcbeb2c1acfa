// Package targetdsim answers targetd's block API, as its source defines it, for one LVM thin pool.
// Volumes are sparse files in a lab guest, and exports are made in that guest's LIO, the kernel's iSCSI target.
package targetdsim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// The server's configuration.
const (
	IQN      = "iqn.2003-01.test.lab:targetd"
	Pool     = "vg0/thin"
	User     = "admin"
	Password = "targetd-canary-password"
)

// A Server is a running simulator.
type Server struct {
	URL string

	// mu runs one call at a time, as targetd does.
	mu      sync.Mutex
	target  lio
	volumes map[string]*volume
	exports []export
	logins  map[string]login
	made    int
	quirks  Quirks
	// tarpit counts the wrong passwords that are waiting for their answer.
	tarpit atomic.Int32
}

// Quirks are states of the server's host that targetd copes with badly.
type Quirks struct {
	// PercentUsed is the sum of the thin pool's percentages of data and of metadata.
	PercentUsed int
	// ForeignLUN means that the target also exports a disk from outside targetd's pools.
	ForeignLUN bool
	// ExportsCutShort makes each export fail between adding its LUN and mapping it.
	ExportsCutShort bool
	// ThickFallback means that the thin pool refuses new volumes, so that targetd makes thick ones.
	ThickFallback bool
}

// SetQuirks replaces the server's quirks.
func (s *Server) SetQuirks(quirks Quirks) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.quirks = quirks
}

// SetClassicSnapshot gives a volume a classic LVM snapshot, as a backup tool does, or removes that.
func (s *Server) SetClassicSnapshot(name string, exists bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.volumes[name].hidden = exists
}

// New returns a simulator that does not listen yet. The guest must have LIO's modules and configfs.
func New(guest *machine.Machine) (*Server, error) {
	s := &Server{target: lio{guest}, volumes: map[string]*volume{}, logins: map[string]login{}}
	return s, guest.MkdirAll(volumeDir)
}

// Start serves a new simulator on an IP address until the test ends.
func Start(t testing.TB, ip string, guest *machine.Machine) *Server {
	t.Helper()
	s, err := New(guest)
	harness.Must(t, err)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", net.JoinHostPort(ip, "0"))
	harness.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: s}}
	server.Start()
	s.URL = server.URL
	t.Cleanup(func() {
		server.Close()
		for _, e := range slices.Clone(s.exports) {
			harness.Must(t, s.unexport(e))
		}
		harness.Must(t, guest.RemoveAll(volumeDir))
	})
	return s
}

// Leftovers lists the volumes and the exports.
func (s *Server) Leftovers() ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	left := slices.Sorted(maps.Keys(s.volumes))
	for _, e := range s.exports {
		left = append(left, fmt.Sprintf("export of %s to %s", e.Name, e.Initiator))
	}
	return left, nil
}

// Restart calls reboot, and then restores LIO's configuration as a server does when it boots.
func (s *Server) Restart(reboot func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := reboot()
	for initiator, login := range s.logins {
		err = errors.Join(err, s.target.setLogin(initiator, login))
	}
	for _, e := range s.exports {
		err = errors.Join(err, s.target.export(s.volumes[e.Name], e))
	}
	return errors.Join(err, s.target.listen())
}

type rpcError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (e rpcError) Error() string { return e.Message }

func refuse(code int, format string, args ...any) error {
	return rpcError{code, fmt.Sprintf(format, args...)}
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Version string          `json:"jsonrpc"`
		ID      int             `json:"id"`
		Method  string          `json:"method"`
		Params  json.RawMessage `json:"params"`
	}
	w.Header().Set("Connection", "close")
	switch user, password, ok := r.BasicAuth(); {
	case !ok, r.ContentLength < 0:
		w.WriteHeader(http.StatusBadRequest)
	case s.tarpit.Load() > 0:
		w.WriteHeader(http.StatusServiceUnavailable)
	case user != User || password != Password:
		s.tarpit.Add(1)
		time.Sleep(2 * time.Second)
		s.tarpit.Add(-1)
		w.WriteHeader(http.StatusUnauthorized)
	case r.Method != http.MethodPost || r.URL.Path != "/targetrpc":
		w.WriteHeader(http.StatusNotFound)
	case json.NewDecoder(r.Body).Decode(&request) != nil || request.Version != "2.0":
		answer(w, 0, nil, refuse(-32600, "not a valid jsonrpc-2.0 request"))
	default:
		result, err := s.call(request.Method, request.Params)
		answer(w, request.ID, result, err)
	}
}

func answer(w http.ResponseWriter, id int, result any, err error) {
	reply := map[string]any{"jsonrpc": "2.0", "id": id}
	if refusal, ok := errors.AsType[rpcError](err); ok {
		reply["error"] = refusal
	} else if err != nil {
		reply["error"] = rpcError{-1, "RTSLibError: " + err.Error()}
	} else {
		reply["result"] = result
	}
	_ = json.NewEncoder(w).Encode(reply)
}

func (s *Server) call(name string, params json.RawMessage) (any, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	handle, ok := map[string]method{
		"pool_list":          query(s.listPools),
		"vol_list":           query(s.listVolumes),
		"export_list":        query(s.listExports),
		"vol_create":         change(s.create),
		"vol_destroy":        change(s.destroy),
		"vol_resize":         change(s.resize),
		"vol_copy":           change(s.copy),
		"export_create":      change(s.createExport),
		"export_destroy":     change(s.destroyExport),
		"initiator_set_auth": change(s.setAuth),
	}[name]
	if !ok {
		return nil, refuse(-32601, "method %s not found", name)
	}
	return handle(params)
}

type method func(params json.RawMessage) (any, error)

// query binds parameters as Python binds keyword arguments: one too many or too few is an error.
func query[Params, Result any](run func(Params) (Result, error)) method {
	return func(raw json.RawMessage) (any, error) {
		var params Params
		var given map[string]json.RawMessage
		decoder := json.NewDecoder(bytes.NewReader(raw))
		decoder.DisallowUnknownFields()
		if decoder.Decode(&params) != nil || json.Unmarshal(raw, &given) != nil ||
			len(given) != reflect.TypeFor[Params]().NumField() {
			return nil, refuse(-32602, "invalid method arguments(s)")
		}
		return run(params)
	}
}

func change[Params any](run func(Params) error) method {
	return query(func(params Params) (any, error) { return nil, run(params) })
}
