// Package scaleio serves volumes from Dell PowerFlex, once called ScaleIO and VxFlex OS.
// The controller calls the gateway; a node needs only its SDC, and no credentials.
package scaleio

import (
	"context"
	"regexp"
	"strings"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/internal/rest"
)

const (
	kib      = 1 << 10
	gib      = 1 << 30
	sizeStep = 8 * gib

	thin  = "ThinProvisioned"
	thick = "ThickProvisioned"
)

// Backend describes the adapter.
func Backend() backends.Backend {
	return backends.Backend{Name: "scaleio", Open: open}
}

type store struct {
	sdc
	env           backends.Env
	gateway       *gateway
	domain, pool  string
	allowUnpadded bool
}

func open(env backends.Env, keys *params.Set) backends.Store {
	client := rest.New(keys, "gateway", "")
	client.URL = gatewayRoot(client.URL)
	return &store{
		env:           env,
		gateway:       newGateway(client, keys.Required("system", "the name or id of the system")),
		domain:        keys.Required("protectionDomain", "the name of the protection domain"),
		pool:          keys.Required("storagePool", "the name of the storage pool"),
		allowUnpadded: keys.Bool("allowUnpaddedPool", false),
		sdc: sdc{
			program:   keys.String("drvCfg", "/opt/emc/scaleio/sdc/bin/drv_cfg"),
			deviceDir: keys.String("deviceDir", "/dev/disk/by-id"),
		},
	}
}

// gatewayRoot accepts a gateway's URL with or without its /api.
func gatewayRoot(url string) string { return strings.TrimSuffix(strings.TrimRight(url, "/"), "/api") }

// class holds the StorageClass parameters.
type class struct {
	mode   string
	limits limits
}

func (s *store) readClass(p *params.Set) class {
	if gatewayRoot(p.String("gateway", "")) != s.gateway.client.URL {
		p.SameAddress("gateway", s.gateway.client.URL)
	}
	p.Same("system", s.gateway.system)
	p.Same("protectionDomain", s.domain)
	p.Same("storagePool", s.pool)
	return class{mode: p.Enum("storageMode", thin, thin, thick), limits: readLimits(p)}
}

func (s *store) Traits(p *params.Set) backends.Traits {
	s.readClass(p)
	return backends.Traits{
		Device: true, RawBlock: true, MultiNode: true, Fences: true, LimitsIO: true, ForgetsChanges: true,
		NeedsSecrets: true, SizeStep: sizeStep, Filesystem: "xfs",
	}
}

func (s *store) Ping(ctx context.Context, secrets backends.Secrets) error {
	_, err := s.gateway.as(secrets).findPool(ctx, s.domain, s.pool)
	return err
}

func (s *store) Close() error { return s.gateway.client.Close() }

// A handle is the name on the array, which has room for 31 characters and no labels. So the name gives the kind:
//
//	hv<owner>-<digest>           a volume, also one that was restored or cloned
//	he<owner>-<digest>           the same, with room for an encryption header
//	hs<owner>-<digest>           a snapshot
//	hg<owner><digest>-<index>    a snapshot in a group, whose handle is the part before the dash
//	ht<tag>-<random>             a scratch volume
//
// The owner is four characters that stand for the cluster and the store. A later scheme must start with other letters.
var (
	anyName      = regexp.MustCompile(`^[!-~]{1,31}$`)
	headerName   = regexp.MustCompile(`^he[a-z2-7]{4}-[a-z2-7]{24}$`)
	snapshotName = regexp.MustCompile(`^(?:hs[a-z2-7]{4}-[a-z2-7]{24}|(hg[a-z2-7]{25})-[0-9a-f]{3})$`)
)

func (s *store) owner() string { return s.env.Owner()[:4] }

func (*store) Validate(handle string, _ *params.Set) error { return checkVolumeName(handle) }

func (s *store) VolumeHandle(name string) string { return "hv" + s.owner() + "-" + s.env.Digest(name) }

func (s *store) HeaderHandle(name string) string { return "he" + s.owner() + "-" + s.env.Digest(name) }

func formatOf(volume string) backends.Format {
	if headerName.MatchString(volume) {
		return backends.WithHeader
	}
	return ""
}

func (s *store) SnapshotHandle(name string) string {
	return "hs" + s.owner() + "-" + s.env.Digest(name)
}

func (s *store) GroupHandle(name string) string { return "hg" + s.owner() + s.env.Digest(name)[:21] }

// groupOf returns the handle of the group that a snapshot belongs to, if any.
func groupOf(snapshot string) string {
	if match := snapshotName.FindStringSubmatch(snapshot); match != nil {
		return match[1]
	}
	return ""
}
