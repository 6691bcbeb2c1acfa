package iscsi

import (
	"errors"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/params"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const testIQN = "iqn.2003-01.example:san"

func TestParsePortal(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1": "192.0.2.1:3260", "192.0.2.1:860": "192.0.2.1:860", "::ffff:192.0.2.1": "192.0.2.1:3260",
		"::1": "[::1]:3260", "[::1]": "[::1]:3260", "[0:0::1]:860": "[::1]:860", "fe80::1%eth0": "[fe80::1%eth0]:3260",
		"localhost": "localhost:3260", "SAN.example:860": "san.example:860",
		"": "", ":3260": "", "san:": "", "san:0": "", "san:65536": "", "-san": "", "a b": "", "[::1": "", "fe80::1%a\nb": "", "../san": "",
	} {
		got, err := parsePortal(text)
		if (err != nil) != (want == "") || (err == nil && got.String() != want) {
			t.Errorf("%q: got %v, error %v; want %q", text, got, err, want)
		}
	}
}

func TestAnAcceptedPortalIsOneWordAndReadsBack(t *testing.T) {
	address := rapid.Map(rapid.SliceOfN(rapid.Byte(), 16, 16), func(b []byte) string { return netip.AddrFrom16([16]byte(b)).String() })
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.OneOf(address, rapid.StringMatching(`[][a1.:%,/ \n-]{0,12}`), rapid.String()).Draw(t, "text")
		p, err := parsePortal(text)
		if err != nil {
			return
		}
		if again, err := parsePortal(p.String()); again != p || strings.ContainsAny(p.Host, " \t\r\n,/[]") {
			t.Fatalf("%q gave %q, which reads as %v, error %v", text, p.Host, again, err)
		}
	})
}

func TestStaticAttributes(t *testing.T) {
	valid := map[string]string{"TargetPortal": " san ", "portals": "SAN:3260, [::1],", "iqn": testIQN, "lun": "0", "chapAuthSession": "True"}
	p := params.New(valid)
	if l := readLUN(p); p.Err() != nil || len(l.portals) != 2 || !l.sessionCHAP || l.discoveryCHAP || l.iface != "default" {
		t.Errorf("got %+v, error %v", l, p.Err())
	}
	for key, values := range map[string][]string{
		"TargetPortal":   {"", ",", "san:x"},
		"portals":        {strings.Repeat("a,", maxPortals+1)},
		"iqn":            {"", "disk", "iqn.a\nnode.startup = automatic", "iqn.a/../b", "iqn." + strings.Repeat("a", 220)},
		"lun":            {"", "-1", "16384"},
		"iscsiInterface": {"../iscsid.conf"},
		"initiatorName":  {"iqn.a b"},
		"chapAuth":       {"true"},
	} {
		for _, value := range values {
			given := maps.Clone(valid)
			given[key] = value
			p := params.New(given)
			Backend().Static(backends.Env{}).Traits(p)
			if err := p.Err(); !errors.Is(err, fault.Invalid) || !strings.Contains(strings.ToLower(err.Error()), strings.ToLower(key)) {
				t.Errorf("%s=%q: got %v, want a mistake that names the key", key, value, err)
			}
		}
	}
}

func TestCredentials(t *testing.T) {
	both := target{discoveryCHAP: true, sessionCHAP: true}
	valid := backends.Secrets{
		otherDiscoveryAuth + "username": "finder", otherDiscoveryAuth + "password": "canary 1",
		sessionAuth + "username": "user", sessionAuth + "password": " canary2\r",
	}
	want := credentials{chap{user: "finder", password: "canary 1"}, chap{user: "user", password: "canary2"}}
	if got, err := both.credentials(valid); got != want {
		t.Errorf("got %v, error %v; want %v", got, err, want)
	}
	for key, value := range map[string]string{
		sessionAuth + "username":      "",
		sessionAuth + "password":      "canary\nnode.startup = automatic",
		sessionAuth + "password_in":   "canary with no user",
		discoveryAuth + "username_in": "canary" + strings.Repeat("x", maxCredential),
	} {
		secrets := maps.Clone(valid)
		secrets[key] = value
		if _, err := both.credentials(secrets); !errors.Is(err, fault.Denied) || !strings.Contains(err.Error(), key) || strings.Contains(err.Error(), "canary") {
			t.Errorf("%s: got %v, want a refusal that names the key and not its value", key, err)
		}
	}
}

func TestAVolumesLoginReplacesAllOfTheHosts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "record")
	conf := "# a = b\r\nnode.session.auth.username_in=host\r\n\r\n  node.session.queue_depth = 64"
	if err := os.WriteFile(file, []byte(conf), 0o600); err != nil {
		t.Fatal(err)
	}
	r, err := readRecord(file)
	chap{user: "u", password: "p = #q"}.applyTo(r, sessionAuth)
	if err := errors.Join(err, r.write(file)); err != nil {
		t.Fatal(err)
	}
	const want = "node.session.auth.authmethod = CHAP\nnode.session.auth.password = p = #q\nnode.session.auth.username = u\nnode.session.queue_depth = 64\n"
	if got, err := os.ReadFile(file); string(got) != want {
		t.Errorf("got %q, error %v; want %q", got, err, want)
	}
}
