//go:build cluster

package scale

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/httpstream"      //nolint:staticcheck // go.mod requires its successor only indirectly
	"k8s.io/apimachinery/pkg/util/httpstream/spdy" //nolint:staticcheck // the same
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/client-go/rest"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/harness"
)

// trimTakes is how long a stand-in takes to trim a node's volumes. Its other answers come at once.
const trimTakes = 100 * time.Millisecond

// front stands between the programs and the API server. It counts their requests, and answers for the driver's pods.
type front struct {
	*httptest.Server
	world *world

	mu sync.Mutex
	// counts are by program, and by method and resource.
	counts map[string]int
}

func startFront(b *testing.B, w *world, config *rest.Config) *front {
	f := &front{world: w, counts: map[string]int{}}
	transport, err := rest.TransportFor(config)
	harness.Must(b, err)
	quiet := log.New(io.Discard, "", 0)
	api := &httputil.ReverseProxy{Transport: transport, ErrorLog: quiet, Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "https", Host: strings.TrimPrefix(apiURL, "https://")})
	}}
	mux := http.NewServeMux()
	mux.Handle("/", api)
	mux.HandleFunc("/api/v1/namespaces/kube-system/pods/{pod}/exec", f.exec)
	// The API server refuses to be a proxy for a pod with a loopback address.
	mux.Handle("/api/v1/namespaces/kube-system/pods/{pod}/proxy/metrics", &httputil.ReverseProxy{
		ErrorLog: quiet, Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL, _ = url.Parse(backupsURL + "/metrics") },
	})
	f.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		mux.ServeHTTP(w, r)
		f.count(r, body)
	}))
	f.EnableHTTP2, f.Config.ErrorLog = true, quiet
	f.StartTLS()
	b.Cleanup(f.Close)
	return f
}

func (f *front) count(r *http.Request, body []byte) {
	program := "kubectl-hawser" // whose exec requests do not name it
	if strings.HasPrefix(r.UserAgent(), "hawser-operator") {
		program = "hawser-operator"
	}
	_, rest, _ := strings.Cut(r.URL.Path, "/v1/")
	parts := strings.Split(rest, "/")
	if len(parts) > 2 && parts[0] == "namespaces" {
		parts = parts[2:]
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.counts[program]++
	if !r.URL.Query().Has("dryRun") && !bytes.Contains(body, []byte("dryRun")) {
		f.counts[r.Method+" "+parts[0]]++
	}
}

func (f *front) counted(key string) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.counts[key]
}

// exec plays kubelet, and the command in the driver's container.
func (f *front) exec(w http.ResponseWriter, r *http.Request) {
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return
	}
	type opened struct {
		httpstream.Stream
		replied <-chan struct{}
	}
	arrivals, query := make(chan opened, 4), r.URL.Query()
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(s httpstream.Stream, replied <-chan struct{}) error {
		arrivals <- opened{s, replied}
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streams, wanted := map[string]httpstream.Stream{}, 3
	if query.Has("stdin") {
		wanted++
	}
	for range wanted {
		s := <-arrivals
		<-s.replied
		streams[s.Headers().Get(corev1.StreamType)] = s
	}
	var question []byte
	if stdin := streams[corev1.StreamTypeStdin]; stdin != nil {
		question, _ = io.ReadAll(stdin)
	}
	driver, command := wellknown.NetworkDriver, query["command"]
	if query.Get("container") == "local" {
		driver = wellknown.LocalDriver
	}
	var answer any = f.world.backups
	if command[0] == "hawser" {
		node := strings.TrimPrefix(r.PathValue("pod"), "hawser-")
		answer = f.world.answer(driver, node, adminapi.Method(command[len(command)-1]), question)
	}
	_ = json.NewEncoder(streams[corev1.StreamTypeStdout]).Encode(answer)
	for _, s := range streams {
		s.Close()
	}
	<-conn.CloseChan()
}

func (w *world) answer(driver, node string, method adminapi.Method, question []byte) any {
	switch method {
	case adminapi.GetStatus:
		return w.status(driver)
	case adminapi.CheckTargets:
		return []adminapi.Target{{Name: "far"}}
	case adminapi.ListStandbys:
		return adminapi.Standbys{Copies: w.standbys}
	case adminapi.ListInventory:
		inventory := adminapi.Inventory{Items: w.items[driver]}
		for i := range w.nodes {
			inventory.Searched = append(inventory.Searched, nodeName(i))
		}
		return inventory
	case adminapi.DescribeItems:
		var request adminapi.DescribeRequest
		_ = json.Unmarshal(question, &request)
		return request.Items
	case adminapi.Trim:
		var trimmed []adminapi.Trimmed
		for _, fs := range w.filesystems[driver+node] {
			trimmed = append(trimmed, adminapi.Trimmed{Volume: fs.ID, Outcome: adminapi.TrimDone, Bytes: gibibyte})
		}
		if trimmed != nil {
			time.Sleep(trimTakes)
		}
		return trimmed
	}
	return method
}

func (w *world) status(driver string) adminapi.Status {
	stores := []adminapi.Store{{Name: "disk", Backend: roles[driver], Asked: true, Room: new(int64(2048 * gibibyte))}}
	status := adminapi.Status{Stores: stores, Channel: &adminapi.Channel{}}
	for i := range w.nodes {
		node := adminapi.Node{Name: nodeName(i), Address: nodeName(i) + ":9826", Problem: "no route to host"}
		if i != lostNode {
			node.Problem, node.Status = "", &adminapi.Status{Stores: stores, Filesystems: w.filesystems[driver+node.Name]}
		}
		status.Channel.Nodes = append(status.Channel.Nodes, node)
	}
	return status
}

// serveStandbys answers the operator, as a controller whose standbys can be listed and never sealed.
func serveStandbys(b *testing.B, listener net.Listener, w *world, secret map[string]string) {
	pair, err := tls.X509KeyPair([]byte(secret["tls.crt"]), []byte(secret["tls.key"]))
	harness.Must(b, err)
	server := &http.Server{Handler: http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); path.Base(r.URL.Path) != string(adminapi.ListStandbys) {
			<-r.Context().Done()
		}
		_ = json.NewEncoder(reply).Encode(adminapi.Standbys{Copies: w.standbys})
	})}
	go func() {
		_ = server.Serve(tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{pair}}))
	}()
	b.Cleanup(func() { server.Close() })
}

// checker plays the operator's hawser-backup. It finds each backup whole, and adds a byte to a file for each volume.
const checker = `#!/bin/sh
shift 6
printf '[{}'
printf ',{"id":"%s"}' "$@"
echo ']'
echo >>/run/checked
`
