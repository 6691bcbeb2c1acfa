// Package address reads servers' addresses as people write them.
// What it accepts is one word, safe in any option or file name.
package address

import (
	"errors"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

var (
	hostName = bounded.Pattern(`^[a-z0-9_][a-z0-9._-]*$`, 253)
	zoneName = regexp.MustCompile(`^[\w.-]{0,15}$`)
)

// Address is a host as Host returns it, and a port.
type Address struct {
	Host string `json:"host"`
	Port uint16 `json:"port"`
}

func (a Address) String() string { return net.JoinHostPort(a.Host, strconv.Itoa(int(a.Port))) }

// Parse reads host, host:port, IPv6, [IPv6] or [IPv6]:port.
func Parse(text string, defaultPort uint16) (Address, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = text, strconv.Itoa(int(defaultPort))
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return Address{}, errors.New("the port is not a number from 1 to 65535")
	}
	host, ok := Host(host)
	if !ok {
		return Address{}, errors.New("it is not host, host:port or [IPv6]:port")
	}
	return Address{host, uint16(number)}, nil
}

// Host returns a name in lower case, or an IP address in its shortest form and without brackets.
func Host(text string) (host string, ok bool) {
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	if ip, err := netip.ParseAddr(text); err == nil {
		return ip.Unmap().String(), zoneName.MatchString(ip.Zone())
	}
	host = strings.ToLower(text)
	return host, hostName.MatchString(host)
}
