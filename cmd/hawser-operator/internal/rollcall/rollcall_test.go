package rollcall

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

const pod = `{metadata: {labels: {app.kubernetes.io/name: hawser, app.kubernetes.io/component: %s}},
  spec: {nodeName: node1, volumes: [{name: tls, secret: {secretName: hawser-%[1]s-tls, optional: true}}],
    containers: [{name: local, ports: [{name: local, containerPort: %d}],
      volumeMounts: [{name: tls, mountPath: /etc/hawser/peers}]}]},
  status: {phase: Running, podIP: "%s", podIPs: [{ip: "%[3]s"}],
    containerStatuses: [{name: local, state: {running: {}}}]}}`

// answer gives the status of a server each time that it is asked.
type answer func() adminapi.Status

func always(status adminapi.Status) answer { return func() adminapi.Status { return status } }

// seeing is the status of a controller that has a problem with its one node, or none.
func seeing(problem string, step adminapi.Step) adminapi.Status {
	node := adminapi.Node{Address: "127.0.0.1:9826", Name: "node1", Problem: problem, Failed: step}
	return adminapi.Status{Channel: &adminapi.Channel{Nodes: []adminapi.Node{node}}}
}

func newRelease(t *testing.T, controller, node answer, nodesTargets ...adminapi.Target) *fakeapi.Server {
	api := fakeapi.New(t)
	for component, status := range map[string]answer{"controller": controller, "node": node} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == adminapi.StatusPath:
				_ = json.NewEncoder(w).Encode(status())
			case component == "node":
				_ = json.NewEncoder(w).Encode(nodesTargets)
			default:
				_, _ = io.WriteString(w, "null")
			}
		}))
		t.Cleanup(server.Close)
		address := netip.MustParseAddrPort(server.Listener.Addr().String())
		api.Set("pods/ns/"+component, pod, component, address.Port(), address.Addr())
	}
	return api
}

// expect checks the output, and that the test fails once if want has FAIL, and otherwise passes.
func expect(t *testing.T, api *fakeapi.Server, patience time.Duration, want string) {
	t.Helper()
	var out strings.Builder
	err := Run(t.Context(), &out, api.Client(), "ns", patience)
	failures := strings.Count(want, "FAIL")
	if !regexp.MustCompile(want).MatchString(out.String()) || (err != nil) != (failures > 0) ||
		strings.Count(out.String(), "FAIL") != failures {
		t.Errorf("want %s, got %q and the error %v", want, out.String(), err)
	}
}

func with(store adminapi.Store) adminapi.Status {
	store.Name, store.Backend = "disk", "local"
	return adminapi.Status{Stores: []adminapi.Store{store}}
}

func TestWhatFailsTheChartsTest(t *testing.T) {
	connected := always(seeing("", ""))
	for want, node := range map[string]adminapi.Status{
		`^ok .*node1: store disk`:          with(adminapi.Store{Asked: true}),
		`^full .*store disk: .*reserve`:    with(adminapi.Store{Asked: true, Room: new(int64(0))}),
		`^FAIL .*store disk: no mount`:     with(adminapi.Store{Asked: true, Problem: "no mount"}),
		`^FAIL .*store disk: .*matches no`: with(adminapi.Store{Excluded: true}),
		`^FAIL .*class xfs: unknown key`:   {Classes: map[string]string{"xfs": "unknown key"}},
	} {
		expect(t, newRelease(t, connected, always(node)), 0, want)
	}
	for component, want := range map[string]string{
		"node": `^FAIL .*the pod is Pending`, "controller": `^FAIL .*ControllerDown: .*it is Pending`,
	} {
		api := newRelease(t, connected, always(adminapi.Status{}))
		api.Set("pods/ns/"+component, "{status: {phase: Pending, containerStatuses: null}}")
		expect(t, api, 0, want)
	}
	if Run(t.Context(), io.Discard, fakeapi.New(t).Client(), "ns", 0) == nil {
		t.Error("a release with no pods passed")
	}
}

func TestATargetThatRefusesItsKeysFailsTheChartsTest(t *testing.T) {
	api := newRelease(t, always(seeing("", "")), always(adminapi.Status{}),
		adminapi.Target{Name: "far", Problem: "it refused the keys"}, adminapi.Target{Name: "near"})
	expect(t, api, 0, `^FAIL .*node1: target far: it refused the keys\n  cure: .*Secret.*\nok .*target near`)
}

func TestAChannelThatStaysDownFailsWithItsCure(t *testing.T) {
	closed := newRelease(t, always(seeing("refused", adminapi.Connect)), always(adminapi.Status{}))
	expect(t, closed, 50*time.Millisecond, `^FAIL  port 9826: NodeUnreachable: .*node1: refused\n  cure: .*firewall`)

	refused := always(seeing("tls: internal error", adminapi.Handshake))
	uncertified := newRelease(t, refused, always(adminapi.Status{Certificate: "no tls.crt"}))
	expect(t, uncertified, 0, `^FAIL  secret hawser-node-tls: .*no tls.crt\n  cure: hawser-operator`)

	unpaired := newRelease(t, refused, always(adminapi.Status{}))
	unpaired.Set("pods/ns/node", "{spec: {volumes: [{name: tls, secret: {secretName: mine, optional: true}}]}}")
	expect(t, unpaired, 24*time.Hour, `^FAIL  peers.controllerSecretName: `) // no waiting cures this
}

func TestTheTestWaitsForTheChannelWithoutAskingTheNodes(t *testing.T) {
	var controllerAsked, nodeAsked atomic.Int32
	api := newRelease(t, func() adminapi.Status {
		if controllerAsked.Add(1) <= 2 {
			return adminapi.Status{Certificate: "no tls.crt", Channel: &adminapi.Channel{Lookup: "no such host"}}
		}
		return seeing("", "")
	}, func() adminapi.Status {
		nodeAsked.Add(1)
		return with(adminapi.Store{Asked: true})
	})
	expect(t, api, 30*time.Second, `^ok .*store disk`)
	if nodeAsked.Load() != 1 {
		t.Errorf("the node was asked %d times", nodeAsked.Load())
	}
}

func TestADeletedSecretFailsTheChartsTest(t *testing.T) {
	api := newRelease(t, always(seeing("", "")), always(adminapi.Status{}))
	api.Set("pods/ns/node", "{spec: {volumes: [{name: far, secret: {secretName: far}}]}}")
	expect(t, api, 0, `^FAIL  secret far: SecretMissing: .*\n  cure: create it again`)
}
