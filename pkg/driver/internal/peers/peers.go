// Package peers is the channel: gRPC over mutual TLS, from a controller to its nodes and from one node to another.
//
// A node serves the CSI services of its local stores there, to the controller alone. The service Peer adds what CSI
// lacks: a heartbeat, the search for an id, and the reading of a volume by another node.
package peers

import (
	"context"
	"errors"
	"math"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/hawser-csi/hawser/internal/base/address"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

const defaultPort = 9826

// Peers is the config's section of that name.
type Peers struct {
	mode      config.Mode
	listen    string
	addresses []address.Address
	secretDir string
	lastGood  atomic.Pointer[identity]
	// localPort is where each node serves local stores under another driver's name, or zero.
	localPort int64
	shared    sharedConns
	// ReplaceStandbyAfter is how long a standby may be away or failing before a controller makes another.
	ReplaceStandbyAfter time.Duration
}

// New reads the keys for a server in this mode.
func New(keys *params.Set, mode config.Mode) (*Peers, error) {
	keys.Required("secretDir", "the directory with ca.crt, tls.crt and tls.key")
	p := &Peers{mode: mode, listen: keys.String("listen", ":9826"), secretDir: keys.Path("secretDir", "")}
	if err := address.CheckListen(p.listen); err != nil {
		keys.Fail("listen", "%q is not :PORT or HOST:PORT: %v", p.listen, err)
	}
	p.localPort = keys.Int("localPort", 0, 1, math.MaxUint16)
	const replaceKey = "replaceStandbyAfter"
	after, err := time.ParseDuration(keys.String(replaceKey, "5m"))
	if p.ReplaceStandbyAfter = after; err != nil || after < time.Second {
		keys.Fail(replaceKey, "%q is not a time of at least a second, such as 90s or 10m", keys.String(replaceKey, ""))
	}
	if mode != config.ModeNode { // the controller tells a node where to read
		keys.Required("addresses", "the nodes, as host or host:port")
	}
	for _, text := range keys.List("addresses") {
		parsed, err := address.Parse(text, defaultPort)
		if err != nil {
			keys.Fail("addresses", "%q: %v", text, err)
		}
		p.addresses = append(p.addresses, parsed)
	}
	return p, keys.Err()
}

// resolve returns every address that it can, beside any error.
func (p *Peers) resolve(ctx context.Context) (hosts []string, failure error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	for _, name := range p.addresses {
		ips, err := net.DefaultResolver.LookupHost(ctx, name.Host)
		failure = errors.Join(failure, err)
		for _, ip := range ips {
			hosts = append(hosts, address.Address{Host: ip, Port: name.Port}.String())
		}
	}
	return hosts, failure
}

// dial makes a client for one node. The environment's proxy is for backup targets, and is not used.
func (p *Peers) dial(host string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	own, err := p.identity()
	if err != nil {
		return nil, err
	}
	return grpc.NewClient("passthrough:///"+host, append(options,
		grpc.WithTransportCredentials(credentials.NewTLS(own.tlsConfig())),
		grpc.WithNoProxy(), grpc.WithDisableRetry(), grpc.WithIdleTimeout(0))...)
}
