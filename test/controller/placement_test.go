package controller

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
)

// withStandbys is setup for a class that has standbys, whose claims are in the namespace shop.
func withStandbys(t *testing.T, nodes int) harness.Setup {
	s := setup(t, nodes)
	s.Parameters["standbyEvery"], s.Parameters["csi.storage.k8s.io/pvc/namespace"] = "1s", "shop"
	return s
}

func (c cluster) standbys(volumes ...*harness.Volume) adminapi.Standbys {
	c.t.Helper()
	all, err := c.AskStandbys(c.t.Context(), adminapi.ListStandbys, harness.StandbyRequest(volumes...))
	harness.Must(c.t, err)
	return all
}

// awaitOn waits until the node has the only standby of each volume.
func (c cluster) awaitOn(node *harness.Server, volumes ...*harness.Volume) {
	c.t.Helper()
	c.AwaitStandbys(c.t, func(all adminapi.Standbys) bool {
		return len(all.Copies) == len(volumes) && len(all.Missing) == 0 &&
			!slices.ContainsFunc(all.Copies, func(s adminapi.Standby) bool { return s.Node != node.Name })
	}, volumes...)
}

func (c cluster) awaitNone(v *harness.Volume) {
	c.t.Helper()
	c.AwaitStandbys(c.t, func(all adminapi.Standbys) bool { return len(all.Copies)+len(all.Missing) == 0 }, v)
}

// awaitRound returns once the controller has dealt with all that the node's volumes needed before the call.
func (c cluster) awaitRound(node *harness.Server) {
	c.t.Helper()
	v := c.volume(node)
	c.AwaitSet(c.t, v)
	harness.Must(c.t, v.Delete(c.t.Context()))
	c.awaitNone(v)
}

func TestStandbysConform(t *testing.T) {
	t.Parallel()
	conformance.Run(t, conformance.Backend{
		New:      func(t *testing.T) harness.Setup { return setup(t, 2) },
		Features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Standbys,
		Only:     []string{"Standby"}, Sample: !long,
	})
}

func TestClassesThatCannotHaveStandbysAreRefused(t *testing.T) {
	s := withStandbys(t, 2)
	s.Config = strings.TrimSuffix(s.Config, "}") + ", nas: {backend: nfs, server: 127.0.0.1, path: /none}}"
	s.Channel, s.Nodes = 0, nil
	d := harness.Start(t, s)
	for want, parameters := range map[string]map[string]string{
		"--mode controller": {},
		"layout: image":     {"layout": "directory"},
		"only local":        {"store": "nas"},
		`"10" is not`:       {"standbyEvery": "10"},
		`"500ms" is not`:    {"standbyEvery": "500ms"},
		`"-10s" is not`:     {"standbyEvery": "-10s"},
	} {
		_, err := d.Create(t.Context(), harness.Claim{Parameters: parameters})
		harness.WantCode(t, err, codes.InvalidArgument, "standbyEvery", want)
	}
	d.Volume(t, harness.Claim{Parameters: map[string]string{"standbyEvery": "0"}})
}

func TestAPodsStandbysMeetWhereItCouldRun(t *testing.T) {
	s := withStandbys(t, 4)
	api := withKubernetes(t, &s)
	const node = `{"metadata": {"labels": {"topology.kubernetes.io/zone": %q, "disk": %q}}}`
	api.Set("nodes/node1", node, "east", "fast")
	api.Set("nodes/node2", node, "east", "fast")
	api.Set("nodes/node3", node, "west", "slow")
	api.Set("nodes/node4", node, "east", "slow")
	api.Set("pods/shop/db", `{"metadata": {"uid": "db"}, "spec": {"nodeName": "node1", "nodeSelector": {"disk": "fast"}}}`)
	c := start(t, s)
	data := c.volume(c.a)
	c.awaitOn(c.Nodes[2], data) // the other zone, while no pod is known
	data.MountIn(t, harness.PodWithUID("db"))
	c.awaitOn(c.b, data)

	log := c.volume(c.a)
	log.MountIn(t, harness.PodWithUID("db"))
	if on := c.AwaitSet(t, data, log); on != c.b {
		t.Fatalf("the pod's standbys are on %s", on.Name)
	}
}

func TestAnEmptyDiskCostsNoStandby(t *testing.T) {
	t.Parallel()
	for name, stateToo := range map[string]bool{"the disk": false, "the disk and the state": true} {
		if stateToo && !long {
			continue
		}
		t.Run(name, func(t *testing.T) {
			c := start(t, withStandbys(t, 2))
			v := c.written(c.a, "the last copy")
			c.AwaitSet(t, v)
			c.a.Stop(t)
			c.shell(`rm -r "$1"/[!.]* "$1"/.hawser/*/*`, c.disk(c.a))
			if stateToo {
				c.shell(`rm -r "$1"/*`, c.a.StateDir)
			}
			c.revive(c.a)
			harness.Must(t, v.Delete(t.Context()))
			c.awaitRound(c.a)

			claim := v.FromStandby(c.a)
			claim.Parameters = map[string]string{"standbyEvery": "0"}
			c.want(c.Volume(t, claim), c.a, "the last copy")
			if ids := idsOn(c.b, c.inventory().Items); !slices.Equal(ids, []string{claim.FromSnapshot}) {
				t.Fatalf("the inventory of the standby's node has %q", ids)
			}
			c.Controller.Ask(t, adminapi.DeleteItem, adminapi.DeleteRequest{ID: claim.FromSnapshot, Node: c.b.Name}, &struct{}{})
			_, err := c.Create(t.Context(), claim)
			harness.WantCode(t, err, codes.NotFound, "standby")
		})
	}
}

func TestAStandbyOutlastsTheDeletionOfAVolumeThatHadGoneBack(t *testing.T) {
	c := start(t, withStandbys(t, 2))
	v := c.written(c.a, "the last copy")
	c.AwaitSet(t, v)
	c.a.Stop(t)
	c.shell(`sed -i -E 's/\.[0-9.]+"/.0"/' "$1"/.hawser/stamps/*`, c.disk(c.a))
	c.revive(c.a)
	c.AwaitStandbys(t, func(all adminapi.Standbys) bool { return len(all.Copies) == 1 && all.Copies[0].Diverged }, v)
	harness.Must(t, v.Delete(t.Context()))
	c.awaitRound(c.a)

	id := v.FromStandby(c.a).FromSnapshot
	if ids := idsOn(c.b, c.inventory().Items); !slices.Equal(ids, []string{id}) {
		t.Fatalf("the inventory of the standby's node has %q", ids)
	}
	c.Controller.Ask(t, adminapi.DeleteItem, adminapi.DeleteRequest{ID: id, Node: c.b.Name}, &struct{}{})
}

func TestAOneOffStandbyCarriesADrain(t *testing.T) {
	c := start(t, setup(t, 2))
	pods := []*harness.Target{c.volume(c.a).Mount(t, c.a), c.volume(c.a).Mount(t, c.a)}
	request := harness.StandbyRequest(pods[0].Volume, pods[1].Volume)
	ask := func(method adminapi.Method) error { return second(c.AskStandbys(t.Context(), method, request)) }
	request.Node = c.a.Name
	harness.WantCode(t, ask(adminapi.KeepStandbys), codes.InvalidArgument, "another node")
	request.Node = c.b.Name
	harness.Must(t, errors.Join(ask(adminapi.KeepStandbys), ask(adminapi.KeepStandbys), ask(adminapi.UpdateStandbys)))
	pods[1].Write(t, "last")
	harness.Must(t, ask(adminapi.UpdateStandbys))

	request.IfCutOff = true
	harness.WantCode(t, ask(adminapi.SealStandbys), codes.FailedPrecondition)
	request.IfCutOff = false
	harness.Must(t, errors.Join(ask(adminapi.SealStandbys), ask(adminapi.UnsealStandbys), ask(adminapi.UpdateStandbys),
		ask(adminapi.SealStandbys), ask(adminapi.KeepStandbys)))
	moved := c.Volume(t, pods[1].Volume.FromStandby(c.b))
	harness.Must(t, errors.Join(ask(adminapi.ReleaseStandbys), ask(adminapi.ReleaseStandbys)))
	if all := c.standbys(); len(all.Copies)+len(all.Missing) > 0 {
		t.Errorf("after the release there are %+v", all)
	}
	c.want(moved, c.b, "last")
}

func TestOnlyTheControllersCertificateReachesStandbys(t *testing.T) {
	s, address := withStandbys(t, 2), harness.FreeAddress()
	s.Controller = &harness.Host{Args: []string{"--http-endpoint", address}}
	c := start(t, s)
	v := c.volume(c.a)
	c.AwaitSet(t, v)
	host, port, _ := net.SplitHostPort(address)
	number, _ := strconv.ParseInt(port, 10, 32)
	server := driverpod.Server{
		Pod:       &corev1.Pod{Status: corev1.PodStatus{PodIP: host}},
		Container: corev1.Container{Name: "local", Ports: []corev1.ContainerPort{{Name: "local", ContainerPort: int32(number)}}},
	}
	list := func(secret map[string]string) (all adminapi.Standbys, err error) {
		ask := driverpod.AskOverTLS(harness.SecretDir(t, secret))
		err = ask(t.Context(), server, adminapi.ListStandbys, adminapi.StandbyRequest{}, &all)
		return all, err
	}
	if all, err := list(c.Issue(harness.ControllerName)); err != nil || len(all.Copies) != 1 {
		t.Errorf("the operator gets %+v, error %v", all, err)
	}
	stranger := harness.Authority(t)(harness.ControllerName)
	stranger["ca.crt"] = c.Issue(harness.PeerName)["ca.crt"]
	for name, secret := range map[string]map[string]string{"a node": c.Issue(harness.PeerName), "a stranger": stranger} {
		if all, err := list(secret); err == nil {
			t.Errorf("%s gets %+v", name, all)
		}
	}
	reply, err := http.Post("http://"+address+adminapi.StandbyPath+string(adminapi.ListStandbys), "", strings.NewReader("{}"))
	harness.Must(t, err)
	if _ = reply.Body.Close(); reply.StatusCode != http.StatusForbidden {
		t.Errorf("plain HTTP gets %s", reply.Status)
	}

	awaitMetric := func(series string) {
		t.Helper()
		harness.Eventually(t, func() error {
			if text := harness.Metrics(t, address); !strings.Contains(text, series) || strings.Contains(text, v.ID) {
				return fmt.Errorf("the metrics lack %s, or name the volume:\n%s", series, text)
			}
			return nil
		})
	}
	label := `{volume="` + adminapi.VolumeLabel(v.ID) + `"} `
	awaitMetric("hawser_standby_lag_seconds" + label)
	c.kill(c.b)
	awaitMetric("hawser_standby_missing" + label + "1")
}

func TestAPodsStandbysAreMissingUntilTheyAreOneInstant(t *testing.T) {
	c := start(t, withStandbys(t, 2))
	data, log := c.volume(c.a), c.volume(c.a)
	c.AwaitSet(t, data)
	c.AwaitSet(t, log)
	// The standbys' node gets no pass, though the controller's connection stands.
	c.kill(c.b)
	c.a.Link.RefuseNew()
	c.revive(c.b)
	data.MountIn(t, harness.PodWithUID("db"))
	log.MountIn(t, harness.PodWithUID("db"))
	all := c.AwaitStandbys(t, func(all adminapi.Standbys) bool {
		return len(all.Copies) == 2 && all.Copies[0].Set == all.Copies[1].Set
	}, data, log)
	seal := func() error {
		return second(c.AskStandbys(t.Context(), adminapi.SealStandbys, harness.StandbyRequest(data, log)))
	}
	harness.WantCode(t, seal(), codes.FailedPrecondition, "different instants")
	if len(all.Missing) != 2 {
		t.Errorf("standbys that cannot be promoted are listed as %+v", all)
	}
	c.a.Link.Mend(t)
	c.AwaitSet(t, data, log)
	harness.Must(t, seal())
	harness.Must(t, second(c.AskStandbys(t.Context(), adminapi.UnsealStandbys, harness.StandbyRequest(data, log))))
}
