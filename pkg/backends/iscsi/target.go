package iscsi

import (
	"errors"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/params"
)

const (
	defaultPort      = 3260
	defaultInterface = "default"
	maxLUN           = 16383
	maxPortals       = 32
)

// These values become lines of open-iscsi's records and names of files, so each is held to its own alphabet.
var (
	iscsiName     = regexp.MustCompile(`^(iqn|eui|naa)\.[!-.0-~]{1,219}$`)
	hostName      = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,252}$`)
	interfaceName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:-]{0,63}$`)
)

// target says where an iSCSI target is and how to log in to it.
type target struct {
	iqn           string
	portals       []portal
	iface         string
	initiatorName string
	discoveryCHAP bool
	sessionCHAP   bool
}

// lun is one disk of a target. The disk must show the serial and the wwid, where they are known.
type lun struct {
	target
	number int
	serial string
	wwid   string
}

func readLUN(p *params.Set) lun {
	p.Required("targetPortal", "the target's address")
	p.Required("lun", "the LUN's number")
	return lun{
		target: readTarget(p, readPortals(p, "targetPortal", "portals")),
		number: int(p.Int("lun", 0, 0, maxLUN)),
		wwid:   readWWID(p),
	}
}

func readWWID(p *params.Set) string { return p.String("wwid", "") }

func readTarget(p *params.Set, portals []portal) target {
	p.Required("iqn", "the target's name")
	t := target{
		iqn:           readName(p, "iqn"),
		portals:       portals,
		iface:         p.String("iscsiInterface", defaultInterface),
		initiatorName: readName(p, "initiatorName"),
		discoveryCHAP: p.Bool("chapAuthDiscovery", false),
		sessionCHAP:   p.Bool("chapAuthSession", false),
	}
	if !interfaceName.MatchString(t.iface) {
		p.Fail("iscsiInterface", "%q is not the name of an interface, as `iscsiadm -m iface` lists them", t.iface)
	}
	return t
}

func readName(p *params.Set, key string) string {
	name := p.String(key, "")
	if name != "" && !iscsiName.MatchString(name) {
		p.Fail(key, "%q is not an iSCSI name of at most 223 bytes, such as iqn.2003-01.example:disk", name)
	}
	return name
}

// readPortals returns the distinct portals under the keys, in their order.
func readPortals(p *params.Set, keys ...string) []portal {
	var portals []portal
	for _, key := range keys {
		items := p.List(key)
		if len(items) > maxPortals || (len(items) == 0 && p.Has(key)) {
			p.Fail(key, "give from 1 to %d portals, with commas between them", maxPortals)
			continue
		}
		for _, item := range items {
			if parsed, err := parsePortal(item); err != nil {
				p.Fail(key, "%q: %v; write host, host:port or [IPv6]:port", item, err)
			} else if !slices.Contains(portals, parsed) {
				portals = append(portals, parsed)
			}
		}
	}
	return portals
}

// portal is an address of a target. Host is a lower-case name, or an IP address in its shortest form.
type portal struct {
	Host string `json:"host"`
	Port uint16 `json:"port"`
}

func (p portal) String() string { return net.JoinHostPort(p.Host, strconv.Itoa(int(p.Port))) }

func parsePortal(text string) (portal, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = text, strconv.Itoa(defaultPort)
		if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
			host = text[1 : len(text)-1]
		}
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return portal{}, errors.New("the port is not a number from 1 to 65535")
	}
	if ip, err := netip.ParseAddr(host); err == nil && (ip.Zone() == "" || interfaceName.MatchString(ip.Zone())) {
		return portal{ip.Unmap().String(), uint16(number)}, nil
	}
	if host = strings.ToLower(host); !hostName.MatchString(host) {
		return portal{}, errors.New("neither an IP address nor a host name")
	}
	return portal{host, uint16(number)}, nil
}
