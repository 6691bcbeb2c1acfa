package s3

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"testing"
	"time"
)

// Delayed returns the address of a proxy on loopback that holds each request for a while, as a distant server would.
func (s Server) Delayed(t testing.TB, delay time.Duration) string {
	transport := &http.Transport{MaxIdleConnsPerHost: 128, DisableCompression: true, WriteBufferSize: 256 << 10}
	pass := &httputil.ReverseProxy{Transport: transport, Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host = "http", s.Address // the header Host stays, since it is signed
	}}
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(delay)
		pass.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	t.Cleanup(transport.CloseIdleConnections)
	return proxy.Listener.Addr().String()
}
