package main

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestAMistakeInTheSchedulesStopsNoOtherWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := options{namespace: "ns", schedulesFile: filepath.Join(t.TempDir(), "schedules.yaml")}
		api, mux := fakeapi.New(t), http.NewServeMux()
		client, err := kube.NewClient(api.Config())
		if err := errors.Join(err, os.WriteFile(o.schedulesFile, []byte("nightly: {keep: 0}"), 0o600)); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := o.runBackups(ctx, client, informer.Nodes(ctx, client), informer.Volumes(ctx, client), "a", mux); err != nil {
			t.Fatal("the program would end:", err)
		}
		time.Sleep(time.Minute)
		reply := httptest.NewRecorder()
		mux.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/readyz", nil))
		if leases := api.Keys("leases"); reply.Code != http.StatusServiceUnavailable || len(leases) > 0 {
			t.Errorf("readiness is %d and the Leases are %v; want an unready pod that takes none", reply.Code, leases)
		}
	})
}

func TestAProxyForTheTargetsIsNotAskedForTheAPIServer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.IsAbs() {
			t.Errorf("the proxy was asked for %s", r.URL)
		}
	}))
	defer server.Close()
	t.Setenv("HTTP_PROXY", server.URL)
	t.Setenv("NO_PROXY", "nothing.test")
	// Go uses no proxy for loopback, so the server goes by another name.
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}
	api, err := connectDirectly(&rest.Config{Host: "http://api.test", Dial: dial})
	if err == nil {
		_, err = api.Now(t.Context())
	}
	if err != nil {
		t.Fatal(err)
	}
}
