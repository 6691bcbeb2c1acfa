package rbd

import (
	"context"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/params"
)

const (
	msgr1Port = 6789
	msgr2Port = 3300
)

type monitor struct {
	host string
	port uint16
}

func (m monitor) String() string { return net.JoinHostPort(m.host, strconv.Itoa(int(m.port))) }

var hostName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,252}$`)

func parseMonitor(text string) (monitor, bool) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), strconv.Itoa(msgr1Port)
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return monitor{}, false
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return monitor{ip.String(), uint16(number)}, ip.Zone() == ""
	}
	host = strings.ToLower(host)
	return monitor{host, uint16(number)}, hostName.MatchString(host)
}

func readMonitors(p *params.Set) []monitor {
	var monitors []monitor
	for _, text := range p.List("monitors") {
		m, ok := parseMonitor(text)
		switch {
		case !ok:
			p.Fail("monitors", "%q is not a host or host:port", text)
		case len(monitors) > 0 && (m.port == msgr2Port) != (monitors[0].port == msgr2Port):
			p.Fail("monitors", "the kernel speaks one protocol at a time: give port %d for every monitor or for none", msgr2Port)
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
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", m.host)
		if err != nil {
			failure = err
		}
		for _, ip := range ips {
			addresses = append(addresses, netip.AddrPortFrom(ip.Unmap(), m.port).String())
		}
	}
	if len(addresses) == 0 {
		return "", fault.Unavailable.Errorf("no monitor has an address: %w", failure)
	}
	return strings.Join(addresses, ","), nil
}
