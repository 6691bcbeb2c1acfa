//go:build lab

package iscsi_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestEverySpellingOfAPortalFindsTheDisk(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	for _, portal := range []string{
		"[" + lab.IPv6 + "]:3260", "[" + lab.IPv6 + "]", lab.IPv6, lab.Name, lab.IP + ":3260",
	} {
		pod := target.block(d, 1, attributes{"targetPortal": portal}).Mount(t, d.Node)
		pod.Want(t, "lun1")
		pod.Unmount(t)
		wantNothing(t, guest)
	}
}

func TestAFailedLoginIsExplainedAndLeavesNothing(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	for name, c := range map[string]struct {
		attributes attributes
		code       codes.Code
		text       string
	}{
		"closed port": {
			attributes{"targetPortal": lab.IP + ":3261"}, codes.Unavailable, "portal " + lab.IP + ":3261: no login",
		},
		"unknown target": {
			attributes{"iqn": "iqn.2000-01.test.lab:none"}, codes.FailedPrecondition, "the target's name",
		},
		"missing LUN":       {attributes{"lun": "7"}, codes.NotFound, "LUN 7"},
		"a controller":      {attributes{"lun": "0"}, codes.NotFound, "no disk"},
		"another WWID":      {attributes{"wwid": "naa.1234"}, codes.FailedPrecondition, "naa.1234"},
		"unknown interface": {attributes{"iscsiInterface": "none"}, codes.FailedPrecondition, `interface "none"`},
		"no multipathd":     {attributes{"portals": lab.SecondIP}, codes.FailedPrecondition, "multipathd"},
		"CHAP and no password": {
			attributes{"chapAuthSession": "True"}, codes.Unauthenticated, "node.session.auth.password",
		},
	} {
		t.Run(name, func(t *testing.T) {
			harness.WantCode(t, target.block(d, 1, c.attributes).Stage(once(t), d.Node), c.code, c.text)
			wantNothing(t, guest)
		})
	}
	t.Run("silent portal", func(t *testing.T) {
		setHostDefault(t, guest, "node.conn[0].timeo.login_timeout = 2")
		lab.Cut(t, lab.IP, iscsiPort)
		harness.WantCode(t, target.block(d, 1, nil).Stage(once(t), d.Node), codes.Unavailable, "portal "+lab.IP+":3260",
			"timed out")
		wantNothing(t, guest)
	})
}

// iscsid goes on with a login whose caller has gone.
func TestALoginThatOutlivesTheDriverIsUndone(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	d := startOn(t, guest, harness.Setup{})
	v := target.block(d, 1, nil)
	mend := lab.Cut(t, lab.IP, iscsiPort)
	staged := make(chan error, 1)
	go func() { staged <- v.Stage(once(t), d.Node) }()
	harness.Eventually(t, func() error {
		_, err := guest.Shell(`[ -n "$(ss -Htn state syn-sent)" ]`)
		return err
	})
	d.Node.Restart(t)
	harness.WantCode(t, <-staged, codes.Unavailable)

	unstaged := make(chan error, 1)
	go func() { unstaged <- v.Unstage(t.Context(), d.Node) }()
	mend()
	harness.Must(t, <-unstaged)
	if connections := harness.Shell(t, guest.Machine,
		`ss -Htn state syn-sent state established dport = :3260`); connections != "" {
		t.Errorf("iscsid is still connecting: %s", connections)
	}
	wantNothing(t, guest)
}

var chapSecrets = map[string]string{
	"discovery.sendtargets.auth.username":    "finder-user",
	"discovery.sendtargets.auth.password":    "canary-finder-pass",
	"discovery.sendtargets.auth.username_in": "portal-user",
	"discovery.sendtargets.auth.password_in": "canary-portal-pass",
	"node.session.auth.username":             "initiator-user",
	"node.session.auth.password":             `canary#=$(x)'"\pass`,
	"node.session.auth.username_in":          "target-user",
	"node.session.auth.password_in":          "canary-target-pass",
}

func (g target) demandCHAP() {
	g.t.Helper()
	for prefix, scope := range map[string]string{
		"discovery.sendtargets.auth.": "", "node.session.auth.": " --tid " + g.id,
	} {
		for suffix, direction := range map[string]string{"": "", "_in": " --outgoing"} {
			account := "--mode account --user " + chapSecrets[prefix+"username"+suffix]
			tgtadm(g.t, account+" --op new --password "+chapSecrets[prefix+"password"+suffix])
			g.t.Cleanup(func() { tgtadm(g.t, account+" --op delete") })
			tgtadm(g.t, account+" --op bind"+scope+direction)
		}
	}
}

// spy returns a stand-in for iscsiadm, and the file in which it notes its arguments and environment.
func spy(t testing.TB, guest *lab.Guest) (program, notes string) {
	t.Helper()
	program = "/run/" + harness.NewName("spy")
	script := "#!/bin/sh\n{ echo \"$@\"; export; } >>\"$0.notes\"\nexec /usr/sbin/iscsiadm \"$@\"\n"
	harness.Must(t, guest.WriteFile(program, []byte(script), 0o700))
	return program, program + ".notes"
}

func TestMutualCHAPForDiscoveryAndSession(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	target.demandCHAP()
	program, notes := spy(t, guest)
	d := startOn(t, guest, harness.Setup{Secrets: chapSecrets, Hidden: []string{"canary"}}, "HAWSER_ISCSIADM="+program)
	both := attributes{"chapAuthDiscovery": "true", "chapAuthSession": "true"}

	for key := range chapSecrets {
		if strings.Contains(key, "password") {
			t.Run("wrong "+key, func(t *testing.T) {
				v := target.block(d, 1, both)
				v.Secrets = maps.Clone(chapSecrets)
				v.Secrets[key] = "canary-wrong-pass"
				code := codes.Unauthenticated
				if strings.HasSuffix(key, "_in") {
					code = codes.FailedPrecondition // iscsiadm does not tell this from a target that does not exist
				}
				harness.WantCode(t, v.Stage(once(t), d.Node), code, "CHAP")
				wantNothing(t, guest)
			})
		}
	}

	pod := target.block(d, 1, both).Mount(t, d.Node)
	pod.Want(t, "lun1")
	if files := harness.Shell(t, guest.Machine, "grep -rl canary /etc/iscsi || true"); files != "" {
		t.Errorf("a password stays in %s", files)
	}
	seen, err := guest.ReadFile(notes)
	harness.Must(t, err)
	if !strings.Contains(string(seen), "--login") {
		t.Fatalf("the stand-in saw no login: %s", seen)
	}
	d.WantNoSecret(t, "iscsiadm's arguments or environment", string(seen))

	// A new iscsid logs in again from what the kernel kept, since there is no record.
	harness.Shell(t, guest.Machine,
		`old=$(pidof iscsid); kill -KILL $old
		for pid in $old; do while [ -e /proc/$pid ]; do sleep 0.1; done; done; iscsid`)
	pod.Write(t, "after iscsid's restart")
	target.dropConnections()
	pod.Write(t, "after a new login")
	pod.Want(t, "after a new login")
	wantCount(t, guest, disks, 1)
}

func (g target) dropConnections() {
	g.t.Helper()
	harness.Eventually(g.t, func() error {
		_, err := machine.Local.Shell(`sid=$(tgtadm --mode conn --op show --tid "$1" | sed -n 's/^Session: //p')
			tgtadm --mode conn --op delete --tid "$1" --sid "$sid" --cid 0`, g.id)
		return err
	})
}

// The stand-in looks while Hawser's records exist, as they do for good if the node loses power then.
func TestTheHostCanListItsRecordsThroughout(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	target.demandCHAP()
	own := "iscsiadm -m node -T iqn.2000-01.test.lab:own -p " + lab.IP + " -I default -o "
	harness.Shell(t, guest.Machine, own+"new")
	defer harness.Shell(t, guest.Machine, own+"delete")
	program := "/run/" + harness.NewName("lister")
	const script = `#!/bin/sh
		for mode in node iface; do /usr/sbin/iscsiadm -m $mode >/dev/null 2>&1; echo "$mode=$?" >>"$0.notes"; done
		exec /usr/sbin/iscsiadm "$@"`
	harness.Must(t, guest.WriteFile(program, []byte(script), 0o700))
	d := startOn(t, guest, harness.Setup{Secrets: chapSecrets}, "HAWSER_ISCSIADM="+program)
	target.block(d, 1, attributes{"chapAuthDiscovery": "true", "chapAuthSession": "true"}).Mount(t, d.Node)
	statuses := harness.Shell(t, guest.Machine, `"$1" -m session -P 3 >/dev/null; sort -u "$1.notes"`, program)
	if statuses != "iface=0\nnode=0" {
		t.Errorf("the host's listings ended with %q", statuses)
	}
}

func TestInterfaceAndInitiatorName(t *testing.T) {
	const bound, given = "iqn.2000-01.test.lab:bound", "iqn.2000-01.test.lab:given"
	guest, target := plainNode(t), newTarget(t, 1)
	harness.Shell(t, guest.Machine, `iscsiadm -m iface -I storage -o new
		iscsiadm -m iface -I storage -o update -n iface.net_ifacename -v eth0 -n iface.initiatorname -v "$1"`, bound)
	t.Cleanup(func() { harness.Must(t, guest.Remove("/etc/iscsi/ifaces/storage")) })
	d := startOn(t, guest, harness.Setup{})
	for want, extra := range map[string]attributes{
		guest.IQN: nil,
		bound:     {"iscsiInterface": "storage"},
		given:     {"iscsiInterface": "storage", "initiatorName": given},
	} {
		pod := target.block(d, 1, extra).Mount(t, d.Node)
		pod.Want(t, "lun1")
		if seen := harness.Shell(t, machine.Local, `tgtadm --mode conn --op show --tid "$1"`,
			target.id); !strings.Contains(seen, want) {
			t.Errorf("the target does not see %s: %s", want, seen)
		}
		device, err := guest.ReadFile(wantCount(t, guest, "/sys/class/iscsi_host/*/netdev", 1)[0])
		if isBound := err == nil && string(device) == "eth0\n"; isBound != (extra != nil) {
			t.Errorf("%v: the session's network device is %q", extra, device)
		}
		pod.Unmount(t)
	}
}

func TestTheHostsProgramIsReachedWithoutAShell(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	// Like Talos, this root has no shell, and /var/lib/iscsi besides the database that Debian's iscsiadm reads.
	const root = "/run/host"
	harness.Shell(t, guest.Machine, `mkdir "$1"; cd "$1"; mkdir -p usr/lib etc/iscsi var/lib/iscsi run/lock sys opt
		cp -a /lib /lib64 .; cp -a /usr/lib64 usr; cp /usr/sbin/iscsiadm opt; cp /etc/iscsi/*.* etc/iscsi
		mount --bind -o ro /usr/lib usr/lib; mount --bind /sys sys`, root)
	t.Cleanup(func() {
		wantCount(t, guest, root+"/*/*/*/nodes/*", 0)
		wantCount(t, guest, root+"/etc/iscsi/nodes/*", 0)
		harness.Must(t, guest.Unmount(root))
	})
	for name, env := range map[string][]string{
		"a directory":   {"HAWSER_ISCSI_ROOT=" + root, "HAWSER_ISCSIADM=/opt/iscsiadm"},
		"iscsid's root": {"HAWSER_ISCSI_ROOT=iscsid"},
	} {
		t.Run(name, func(t *testing.T) {
			d := startOn(t, guest, harness.Setup{}, env...)
			target.block(d, 1, nil).Mount(t, d.Node).Want(t, "lun1")
		})
	}
}

func TestWithoutIscsiadmOnlyISCSIFails(t *testing.T) {
	guest, target := plainNode(t), newTarget(t, 1)
	config := fmt.Sprintf("stores: {disk: {backend: local, path: %s/disk}}", harness.Dir(t))
	d := startOn(t, guest, harness.Setup{Config: config}, "HAWSER_ISCSI_ROOT=/run")
	harness.WantCode(t, target.block(d, 1, nil).Stage(once(t), d.Node), codes.FailedPrecondition, "iscsiadm")
	_, err := harness.Retry(t.Context(), d.Node.Probe, &csi.ProbeRequest{})
	harness.Must(t, err)
	d.Volume(t, harness.Claim{Parameters: attributes{"layout": "directory"}}).Mount(t, d.Node).Write(t, "local")
}
