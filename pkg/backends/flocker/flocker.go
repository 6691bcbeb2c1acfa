// Package flocker serves datasets from Flocker's control service.
//
// A write changes only the wanted configuration; the agent on a dataset's primary node then makes, formats and mounts
// it. Flocker cannot snapshot, grow or share a dataset, or give it as a raw device.
package flocker

import (
	"context"
	"net/http"
	"strings"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/internal/rest"
)

// Backend describes the adapter.
func Backend() backends.Backend {
	return backends.Backend{Name: "flocker", Open: open}
}

type store struct {
	env     backends.Env
	client  *rest.Client
	eraFile string
}

func open(env backends.Env, keys *params.Set) backends.Store {
	client := rest.New(keys, "endpoint", "")
	client.URL = strings.TrimSuffix(client.URL, "/v1")
	client.Alias = "control-service" // Flocker's CA makes version 1 certificates, whose alternative names Go ignores
	if strings.HasPrefix(client.URL, "http://") {
		keys.Fail("endpoint", "must start with https://, since Flocker knows its users by their certificates")
	}
	return &store{env: env, client: client, eraFile: keys.String("eraFile", "/proc/sys/kernel/random/boot_id")}
}

func readProfile(p *params.Set) string { return p.Enum("profile", "", "gold", "silver", "bronze") }

func (s *store) Traits(p *params.Set) backends.Traits {
	readProfile(p)
	return backends.Traits{NeedsSecrets: true, SizeStep: 1 << 10, MinSize: 64 << 20}
}

func (s *store) Ping(ctx context.Context, secrets backends.Secrets) error {
	return api{s.client, secrets}.call(ctx, http.MethodGet, "/version", nil, &struct{ Flocker string }{})
}

func (s *store) Close() error { return s.client.Close() }
