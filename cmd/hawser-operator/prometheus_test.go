package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

const chart = "../../deploy/helm/hawser/"

// scraped has the address of each pod.
type scraped map[string]string

// TestPrometheusAnswersTheDashboardAndTheAlerts has a real Prometheus scrape a controller, a node and the operator.
func TestPrometheusAnswersTheDashboardAndTheAlerts(t *testing.T) {
	harness.BackupBinary(t)
	pods := scraped{}
	for _, pod := range []string{"controller", "node", "operator", "backups"} {
		pods[pod] = harness.FreeAddress()
	}
	p := startPrometheus(t, pods)
	volume, backup := startServers(t, pods)
	registered := startOperator(t, pods, volume, backup)

	queries := dashboardQueries(t)
	harness.Eventually(t, func() (err error) {
		for _, q := range queries {
			err = errors.Join(err, p.drawn(q))
		}
		return err
	})
	for query, want := range map[string]string{
		`hawser_claim_info * on (volume) group_left () hawser_volume_used_bytes > 1e6`: "db",
		`hawser_claim_node_lost{lost_node="gone"} == 1`:                                "stranded",
	} {
		if found, err := p.query(query); err != nil || len(found) != 1 || found[0].Metric["claim"] != want {
			t.Errorf("%s gave %v, %v; want the claim %s", query, found, err, want)
		}
	}
	if page := harness.Metrics(t, pods["operator"]) + harness.Metrics(t, pods["node"]); strings.Contains(page, "shop") ||
		strings.Contains(page, volume) {
		t.Errorf("a scraper without the token sees:\n%s", page)
	}

	// A query that ends in "or vector(0)" has an answer whatever it names, and an alert should have none.
	queries = append(queries, alertQueries(t)...)
	harness.Eventually(t, func() (err error) {
		known := p.labels(t, registered)
		for _, q := range queries {
			_, failure := p.query(q.Expr)
			err = errors.Join(err, failure, known.check(q))
		}
		return err
	})
}

// startServers brings about every metric of a server's, and returns the ids of a staged volume and of its backup.
func startServers(t *testing.T, pods scraped) (volume, backup string) {
	dir := harness.Dir(t)
	classes := writeFile(t, "classes.json", `[{"name": "typo", "parameters": {"layot": "image"}}]`)
	host := func(pod string) harness.Host {
		return harness.Host{Args: []string{"--http-endpoint", pods[pod], "--classes", classes}}
	}
	d := harness.Start(t, harness.Setup{
		Config: fmt.Sprintf("stores: {disk: {backend: local, path: %s/%s/disk}}\nbackups: {far: {path: %s, secretDir: %s}}",
			dir, harness.Folder, t.TempDir(), harness.SecretDir(t, map[string]string{"passphrase": "a long one"})),
		Channel: harness.Direct, Controller: new(host("controller")), Nodes: []harness.Host{host("node"), {}},
		Size: 16 * harness.MiB,
	})
	v := d.Volume(t, harness.Claim{Parameters: map[string]string{"standbyEvery": "1h"}})
	pod := v.Mount(t, d.Node)
	harness.Must(t, os.WriteFile(filepath.Join(pod.Path, "data"), harness.Pattern("data", harness.MiB), 0o600))
	taken, err := v.BackUp(t.Context(), "", "far")
	harness.Must(t, err)
	harness.Must(t, unix.Unmount(pod.Path, 0)) // which makes the volume unhealthy
	if _, err := d.Controller.CreateVolume(t.Context(), &csi.CreateVolumeRequest{}); err == nil {
		t.Fatal("an empty request did not fail")
	}
	return v.ID, taken.GetSnapshotId()
}

// startOperator runs the operator in this process, on a stand-in for the API server.
func startOperator(t *testing.T, pods scraped, volume, backup string) *registry {
	api := fakeapi.New(t)
	api.Set("serviceaccounts/ns/hawser-operator", "{}")
	api.Set("nodes/node1", `{status: {conditions: [{type: Ready, status: "True"}]}}`)
	for claim, at := range map[string][2]string{"db": {volume, "node1"}, "stranded": {"v1:disk:other", "gone"}} {
		api.Set("persistentvolumeclaims/shop/"+claim, `{metadata: {uid: %s, creationTimestamp: %q},
			spec: {volumeName: %[1]s}, status: {phase: Bound}}`, claim, time.Now().UTC().Format(time.RFC3339))
		api.Set("persistentvolumes/"+claim, `{status: {phase: Bound}, spec: {claimRef: {namespace: shop, name: %s},
			csi: {driver: local.csi.hawser.io, volumeHandle: %q}, nodeAffinity: {required: {nodeSelectorTerms:
			[{matchExpressions: [{key: local.csi.hawser.io/node, operator: In, values: [%s]}]}]}}}}`, claim, at[0], at[1])
	}
	for name, damage := range map[string]string{"whole": "", "damaged": "a pack is missing"} {
		api.Set("volumesnapshotcontents/"+name, `{metadata: {creationTimestamp: %q,
			labels: {csi.hawser.io/claim-uid: db}, annotations: {csi.hawser.io/damage: %q}},
			spec: {deletionPolicy: Retain, volumeSnapshotRef: {namespace: shop, name: %s}, source: {volumeHandle: %q}},
			status: {readyToUse: true, snapshotHandle: %q}}`, time.Now().UTC().Format(time.RFC3339), damage, name, volume, backup)
	}
	// A leader whose caches are still empty would not look at the backups again for a minute.
	var ready atomic.Bool
	api.Before = func(r fakeapi.Request) error {
		if r.Name == backupsLease && !ready.Load() {
			return errors.New("not yet")
		}
		return nil
	}

	registered := &registry{Registry: prometheus.NewRegistry()}
	prometheus.DefaultRegisterer, prometheus.DefaultGatherer = registered, registered
	mainAddress, backupsAddress, tokenFile = pods["operator"], pods["backups"], writeFile(t, "token", "open")
	configFile = writeFile(t, "config.yaml", "{}")
	o := options{
		namespace: "ns", certificates: true, failover: true, budgets: "{far: {}}",
		schedulesFile: writeFile(t, "schedules.yaml", "yearly: {target: far, cron: '@yearly', selector: {}, keep: 1}"),
	}
	var running sync.WaitGroup
	running.Go(func() {
		if err := o.serve(t.Context(), api.Client(), "operator"); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
	harness.Eventually(t, func() error {
		reply, err := http.Get("http://" + backupsAddress + "/readyz")
		if err == nil && reply.Body.Close() == nil && reply.StatusCode != http.StatusOK {
			return errors.New(reply.Status)
		}
		return err
	})
	ready.Store(true)
	return registered
}

// registry also keeps the collectors, since some of the operator's metrics have series only during a failover.
type registry struct {
	*prometheus.Registry
	collectors sync.Map
}

func (r *registry) MustRegister(collectors ...prometheus.Collector) {
	r.Registry.MustRegister(collectors...)
	for _, c := range collectors {
		r.collectors.Store(&c, c)
	}
}

func writeFile(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	harness.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// server is the address of a Prometheus.
type server string

// startPrometheus labels the pods as the chart's PodMonitor does.
func startPrometheus(t *testing.T, pods scraped) server {
	if _, err := exec.LookPath("prometheus"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this test needs prometheus, which make test installs")
	}
	var targets []string
	for pod, address := range pods {
		targets = append(targets, fmt.Sprintf("{targets: [%q], labels: {namespace: ns, pod: %s, node: node1}}", address, pod))
	}
	config := writeFile(t, "prometheus.yaml", `scrape_configs: [{job_name: hawser, scrape_interval: 1s,
  authorization: {credentials: open}, static_configs: [`+strings.Join(targets, ", ")+"]}]")
	address, log := harness.FreeAddress(), &bytes.Buffer{}
	cmd := exec.CommandContext(t.Context(), "prometheus", "--config.file="+config, "--web.listen-address="+address,
		"--storage.tsdb.path="+t.TempDir())
	cmd.Stderr = log
	harness.Must(t, cmd.Start())
	t.Cleanup(func() {
		if _ = cmd.Wait(); t.Failed() {
			t.Logf("the log of Prometheus:\n%s", log)
		}
	})
	return server(address)
}

type series struct{ Metric map[string]string }

var variables = strings.NewReplacer("$__rate_interval", "1m", "$namespace", ".*")

func (s server) query(expr string) ([]series, error) {
	reply, err := http.PostForm("http://"+string(s)+"/api/v1/query", url.Values{"query": {variables.Replace(expr)}})
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result []series }
	}
	if err := json.NewDecoder(reply.Body).Decode(&answer); err != nil || answer.Error != "" {
		return nil, cmp.Or(err, fmt.Errorf("%s: %s", expr, answer.Error))
	}
	return answer.Data.Result, nil
}

// query is a panel's, an alert's, or a series that an alert's test feeds in.
type query struct {
	Expr, LegendFormat string
	Annotations        struct{ Summary string }
}

// drawn fails unless the panel would show a series, with every label of its legend.
func (s server) drawn(q query) error {
	found, err := s.query(q.Expr)
	if err != nil {
		return err
	}
	named := func(one series) bool {
		return !slices.ContainsFunc(matches(`\{\{(\w+)\}\}`, q.LegendFormat), func(l string) bool { return one.Metric[l] == "" })
	}
	if !slices.ContainsFunc(found, named) {
		return fmt.Errorf("%s gave %v for the legend %q", q.Expr, found, q.LegendFormat)
	}
	return nil
}

// matches returns the first group of each match.
func matches(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

func readYAML(t *testing.T, path string, into any) {
	text, err := os.ReadFile(path)
	harness.Must(t, errors.Join(err, yaml.Unmarshal(text, into)))
}

func dashboardQueries(t *testing.T) (all []query) {
	var dashboard struct{ Panels []struct{ Targets []query } }
	readYAML(t, chart+"dashboard.json", &dashboard)
	for _, panel := range dashboard.Panels {
		if all = append(all, panel.Targets...); len(panel.Targets) == 0 {
			t.Error("a panel has no query")
		}
	}
	return all
}

// alertQueries has the series of the alerts' tests too, so that those cannot pass on labels that no pod serves.
func alertQueries(t *testing.T) (all []query) {
	var alerts struct{ Groups []struct{ Rules []query } }
	readYAML(t, chart+"alerts.yaml", &alerts)
	for _, group := range alerts.Groups {
		all = append(all, group.Rules...)
	}
	files, err := filepath.Glob("../../deploy/testdata/alerts/*.yaml")
	harness.Must(t, err)
	for _, file := range files {
		var suite struct {
			Tests []struct {
				Input []struct{ Series string } `json:"input_series"`
			}
		}
		readYAML(t, file, &suite)
		for _, test := range suite.Tests {
			for _, input := range test.Input {
				all = append(all, query{Expr: input.Series})
			}
		}
	}
	return all
}

// schema has the names of each metric's labels.
type schema map[string][]string

// labels returns the metrics that Prometheus has, and those that the operator has registered.
func (s server) labels(t *testing.T, registered *registry) schema {
	known := schema{}
	all, err := s.query(`{job="hawser"}`)
	harness.Must(t, err)
	for _, one := range all {
		for label := range one.Metric {
			known[one.Metric["__name__"]] = append(known[one.Metric["__name__"]], label)
		}
	}
	described := make(chan *prometheus.Desc, 1000)
	for _, c := range registered.collectors.Range {
		c.(prometheus.Collector).Describe(described)
	}
	close(described)
	for desc := range described {
		name := matches(`fqName: "(\w+)"`, desc.String())[0]
		own := strings.Split(matches(`variableLabels: \{(.*?)\}`, desc.String())[0], ",")
		known[name] = slices.Concat(known[name], own, known["up"])
	}
	return known
}

// check fails for a metric that does not exist, and for a label that none of the query's metrics has.
func (known schema) check(q query) (err error) {
	var has []string
	for _, metric := range matches(`\b(hawser_\w+|up\b)`, q.Expr) {
		if has = append(has, known[metric]...); known[metric] == nil {
			err = errors.Join(err, fmt.Errorf("%s: no pod serves %s", q.Expr, metric))
		}
	}
	lists := matches(`\b(?:by|on|without|ignoring|group_left|group_right) *\((.*?)\)`, q.Expr)
	for _, label := range slices.Concat(matches(`(\w+)`, strings.Join(lists, ",")),
		matches(`(\w+) *(?:=|!=|=~|!~) *"`, q.Expr), matches(`\$labels\.(\w+)`, q.Annotations.Summary)) {
		if !slices.Contains(has, label) {
			err = errors.Join(err, fmt.Errorf("%s: its metrics have no label %s", q.Expr, label))
		}
	}
	return err
}
