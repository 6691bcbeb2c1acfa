package limits

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestCrowdOnTheHTTPPortShutsNobodyOut(t *testing.T) {
	hawser := program(t, "hawser")
	for name, sent := range map[string]string{
		"silent":        "",
		"kept alive":    "GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n",
		"half a header": "GET /healthz HTTP/1.1\r\nHo",
		"half a body":   "GET /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nx",
	} {
		t.Run(name, func(t *testing.T) {
			free, err := net.Listen("tcp", "127.0.0.1:0")
			harness.Must(t, err)
			harness.Must(t, free.Close())
			address, args := free.Addr().String(), serve(t, hawser)
			server := capped(t, []string{"--nofile=128"}, append(args, "--http-endpoint", address)...)
			harness.Must(t, server.Start())
			t.Cleanup(func() { _ = server.Wait() })
			harness.Eventually(t, func() error { return get(t.Context(), address, "/healthz") })

			for range 1100 {
				conn, err := net.Dial("tcp", address)
				harness.Must(t, err)
				defer conn.Close()
				_, _ = io.WriteString(conn, sent) // the server may have hung up already
			}
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			harness.Must(t, errors.Join(get(ctx, address, "/healthz"), get(ctx, address, "/metrics")))
			conn, err := grpc.NewClient("unix://"+args[len(args)-1],
				grpc.WithTransportCredentials(insecure.NewCredentials()))
			harness.Must(t, err)
			defer conn.Close()
			_, err = csi.NewIdentityClient(conn).Probe(ctx, &csi.ProbeRequest{})
			harness.Must(t, err)
		})
	}
}

// get uses a new connection, as kubelet's probes do.
func get(ctx context.Context, address, path string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return err
	}
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return errors.New(reply.Status)
	}
	return nil
}
