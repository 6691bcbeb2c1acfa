package rbd

import (
	"context"
	"net"
	"net/netip"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/address"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const (
	msgr1Port = 6789
	msgr2Port = 3300
)

func readMonitors(p *params.Set) []address.Address {
	var monitors []address.Address
	for _, text := range p.List("monitors") {
		m, err := address.Parse(text, msgr1Port)
		switch {
		case err != nil:
			p.Fail("monitors", "%q: %v", text, err)
		case strings.Contains(m.Host, "%"):
			p.Fail("monitors", "%q has a zone, which the kernel's client does not take", text)
		case len(monitors) > 0 && (m.Port == msgr2Port) != (monitors[0].Port == msgr2Port):
			p.Fail("monitors", "the kernel speaks one protocol at a time: give port %d for every monitor or for none",
				msgr2Port)
		default:
			monitors = append(monitors, m)
		}
	}
	return monitors
}

// resolveMonitors returns the monitors' numeric addresses as one list. The kernel cannot resolve names,
// and Ceph's programs give up if any one name fails.
func (s *store) resolveMonitors(ctx context.Context) (string, error) {
	var addresses []string
	var failure error
	for _, m := range s.monitors {
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", m.Host)
		if err != nil {
			failure = err
		}
		for _, ip := range ips {
			addresses = append(addresses, netip.AddrPortFrom(ip.Unmap(), m.Port).String())
		}
	}
	if len(addresses) == 0 {
		return "", fault.Unavailable.Errorf("no monitor has an address: %w", failure)
	}
	return strings.Join(addresses, ","), nil
}
