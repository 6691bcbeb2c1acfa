package iscsi

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const testIQN = "iqn.2003-01.com.example:san"

func TestStaticAttributes(t *testing.T) {
	valid := map[string]string{
		"TargetPortal": " san ", "portals": "SAN:3260, [::1],", "iqn": testIQN, "lun": "0", "chapAuthSession": "True",
	}
	p := params.New(valid)
	if l := readLUN(p); p.Err() != nil || len(l.portals) != 2 || !l.sessionCHAP || l.discoveryCHAP ||
		l.iface != "default" {
		t.Errorf("got %+v, error %v", l, p.Err())
	}
	for key, values := range map[string][]string{
		"TargetPortal": {"", ",", "san:x"},
		"portals":      {strings.Repeat("a,", maxPortals+1)},
		"iqn": {
			"", "disk", "iqn.a\nnode.startup = automatic", "iqn.a/../b", "iqn." + strings.Repeat("a", 220),
		},
		"lun":            {"", "-1", "32768"},
		"iscsiInterface": {"../iscsid.conf"},
		"initiatorName":  {"iqn.a b"},
		"chapAuth":       {"true"},
	} {
		for _, value := range values {
			given := maps.Clone(valid)
			given[key] = value
			p := params.New(given)
			Backend().Static(backends.Env{}).Traits(p)
			if err := p.Err(); !errors.Is(err, fault.Invalid) ||
				!strings.Contains(strings.ToLower(err.Error()), strings.ToLower(key)) {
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
		if _, err := both.credentials(secrets); !errors.Is(err, fault.Denied) || !strings.Contains(err.Error(), key) ||
			strings.Contains(err.Error(), "canary") {
			t.Errorf("%s: got %v, want a refusal that names the key and not its value", key, err)
		}
	}
}

func TestASecretMayHoldOneOfTheTwoLogins(t *testing.T) {
	both, login := target{discoveryCHAP: true, sessionCHAP: true}, chap{user: "u", password: "p"}
	for prefix, want := range map[string]credentials{
		sessionAuth: {session: login}, discoveryAuth: {discovery: login}, otherDiscoveryAuth: {discovery: login},
	} {
		secrets := backends.Secrets{prefix + "username": "u", prefix + "password": "p"}
		if got, err := both.withLoginsIn(secrets).credentials(secrets); err != nil || got != want {
			t.Errorf("%s: got %v, %v", prefix, got, err)
		}
	}
	for _, secrets := range []backends.Secrets{
		{"username": "u", "password": "p"},
		{sessionAuth + "username": "u", sessionAuth + "password": "p", discoveryAuth + "username": "u"},
	} {
		if _, err := both.withLoginsIn(secrets).credentials(secrets); !errors.Is(err, fault.Denied) {
			t.Errorf("%v: got %v, want a refusal", secrets, err)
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
	const want = "node.session.auth.authmethod = CHAP\nnode.session.auth.password = p = " +
		"#q\nnode.session.auth.username = u\nnode.session.queue_depth = 64\n"
	if got, err := os.ReadFile(file); string(got) != want {
		t.Errorf("got %q, error %v; want %q", got, err, want)
	}
}
