package harness

import (
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"testing"

	"github.com/hawser-csi/hawser/test/sim"
)

// InPod returns a Host that reaches an API server as a pod of the namespace system does. Its token is "token".
func InPod(t *testing.T, api http.RoundTripper) Host {
	t.Helper()
	authority := sim.NewAuthority(t)
	server := httptest.NewUnstartedServer(&httputil.ReverseProxy{Transport: api, Rewrite: func(*httputil.ProxyRequest) {}})
	server.TLS = authority.Serve("api", "127.0.0.1")
	server.StartTLS()
	t.Cleanup(server.Close)
	host, port, err := net.SplitHostPort(server.Listener.Addr().String())
	Must(t, err)
	account := SecretDir(t, map[string]string{"token": "token", "ca.crt": authority.PEM, "namespace": "system"})
	return Host{
		Env:  []string{"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port},
		Args: []string{"--service-account-dir", account},
	}
}
