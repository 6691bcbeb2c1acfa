//go:build cluster

// Package scale times the plugin and the operator against a real etcd and API server, which make cluster-setup fetches.
// Stand-ins answer for the driver's pods and the backup target, so the figures leave out what those would take.
package scale

import (
	"bufio"
	"context"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
)

var programs = flag.String("programs", "", "time the kubectl-hawser and hawser-operator of this `directory`")

const mainURL, backupsURL = "http://127.0.0.1:9827", "http://127.0.0.1:9828"

// TestMain gives the run a network, a /run and an /etc of its own, since the operator expects those of a pod.
func TestMain(m *testing.M) {
	harness.Sandbox{Namespaces: unix.CLONE_NEWNET, Enter: func(scratch string) (string, error) {
		cmd := exec.Command("sh", "-ec", `ip link set lo up; mount -t tmpfs none /run; mkdir /run/upper /run/work
			mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work none /etc`)
		cmd.Stderr = os.Stderr
		return scratch, cmd.Run()
	}}.Main(m)
}

func BenchmarkScale(b *testing.B) {
	harness.NeedRoot(b)
	if *programs == "" {
		*programs = b.TempDir()
		for _, name := range []string{"kubectl-hawser", "hawser-operator"} {
			harness.Must(b, harness.BuildStatic("./cmd/"+name, filepath.Join(*programs, name)))
		}
	}
	for _, claims := range []int{200, 10_000} {
		b.Run(fmt.Sprint(claims), func(b *testing.B) {
			patience = 20*time.Second + time.Duration(claims)*20*time.Millisecond
			c := newCluster(b, claims)
			c.timeOperator(b)
			c.timeSchedules(b)
		})
	}
}

type cluster struct {
	*front
	api kube.Client
	// operator is the one that runs now.
	operator *exec.Cmd
	stop     func()
}

func write(b *testing.B, dir string, files map[string]string) {
	harness.Must(b, os.MkdirAll(dir, 0o755))
	for name, text := range files {
		harness.Must(b, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o700))
	}
}

func newCluster(b *testing.B, claims int) *cluster {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Must(b, err)
	w, secret := newWorld(claims, listener.Addr().(*net.TCPAddr).Port), harness.Authority(b)(adminapi.ControllerName)
	serveStandbys(b, listener, w, secret)
	config := startAPIServer(b, w.objects)
	c := &cluster{front: startFront(b, w, config), stop: func() {}}
	w.objects = nil
	c.api, err = kube.NewClient(config)
	harness.Must(b, err)
	const account = "/var/run/secrets/kubernetes.io/serviceaccount"
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate().Raw})
	write(b, account, map[string]string{"token": token, "ca.crt": string(authority)})
	write(b, "/etc/hawser/metrics", map[string]string{"token": token})
	write(b, "/etc/hawser/secrets/peers", secret)
	write(b, "/run", map[string]string{"hawser-backup": checker, "checked": "", "kubeconfig": fmt.Sprintf(`{
 current-context: a, contexts: [{name: a, context: {cluster: a}}],
 clusters: [{name: a, cluster: {server: %q, certificate-authority: %s/ca.crt}}]}`, c.URL, account)})
	return c
}

// usage returns a running process's peak resident memory in MiB, and its own CPU time in seconds.
func usage(cmd *exec.Cmd) (peak, cpu float64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	_, _ = fmt.Sscan(line, &peak)
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", cmd.Process.Pid))
	var user, system float64
	if fields := strings.Fields(string(stat)); len(fields) > 14 {
		_, _ = fmt.Sscan(fields[13]+" "+fields[14], &user, &system)
	}
	return peak / 1024, (user + system) / 100
}

func report(b *testing.B, began time.Time, cpu, peak float64, requests int) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(time.Since(began).Seconds(), "s")
	b.ReportMetric(cpu, "cpu-s")
	b.ReportMetric(peak, "peak-MiB")
	b.ReportMetric(float64(requests), "requests")
}

// timePlugin times each command until it prints what shows that it has done its work.
func (c *cluster) timePlugin(b *testing.B) {
	for _, command := range [][3]string{
		{"status", "status", "node node-000: NodeLost"},
		{"orphans", "orphans", "Use --adopt ID"},
		{"move", "move -n large data-db0-3 --to-node node-005 --evict", "Nothing"},
		{"drain", "drain node-002", "Nothing"},
		{"restore", "restore -n large statefulset/db3", "Nothing"},
		{"recover", "recover node-000", "Nothing"},
		{"migrate", "migrate", fmt.Sprint("share-", c.world.nodes)},
		{"backup-list", "backup list --latest", "team-0"},
		{"backup-now", "backup now -n large data-db0-3", "Backing up"},
		{"trim", "trim", "Discarded"},
		{"version", "version", "operator:"},
	} {
		b.Run(command[0], func(b *testing.B) { c.runPlugin(b, command[1], command[2]) })
	}
}

func (c *cluster) runPlugin(b *testing.B, args, sign string) {
	cmd := exec.Command(filepath.Join(*programs, "kubectl-hawser"), strings.Fields(args)...)
	output, err := cmd.StdoutPipe()
	cmd.Env, cmd.Stderr = []string{"KUBECONFIG=/run/kubeconfig"}, cmd.Stdout
	began, before := time.Now(), c.counted("kubectl-hawser")
	harness.Must(b, errors.Join(err, cmd.Start()))
	done, found := make(chan struct{}), false
	var said strings.Builder
	go func() {
		defer close(done)
		for lines := bufio.NewScanner(io.TeeReader(output, &said)); !found && lines.Scan(); {
			found = strings.Contains(lines.Text(), sign)
		}
	}()
	var peak float64
	for running := true; running; {
		now, _ := usage(cmd)
		select {
		case <-done:
			running = false
		case <-time.After(5 * time.Millisecond):
		}
		peak = max(peak, now)
	}
	_, _ = cmd.Process.Kill(), cmd.Wait()
	if text := said.String(); !found {
		b.Fatalf("%s did not print %q:\n%s", args, sign, text[max(0, len(text)-3000):])
	}
	cpu := cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	report(b, began, cpu.Seconds(), peak, c.counted("kubectl-hawser")-before)
}

// restart replaces the operator.
func (c *cluster) restart(b *testing.B, cron string, keep int, args ...string) {
	c.stop()
	write(b, "/run", map[string]string{"schedules": fmt.Sprintf(
		`nightly: {target: far, cron: %q, keep: %d, selector: {matchLabels: {backup: "yes"}}}`, cron, keep)})
	host, port, _ := net.SplitHostPort(c.Listener.Addr().String())
	c.operator = exec.Command(filepath.Join(*programs, "hawser-operator"),
		append(args, "--certificates", "--schedules=/run/schedules", `--verify={"far":{}}`)...)
	c.operator.Env = []string{"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port, "PATH=/run"}
	c.stop = daemon(b, c.operator)
}

// measure reports what the operator uses during some work. Its peak memory is that since it started.
func (c *cluster) measure(b *testing.B, name string, work func(*testing.B)) {
	b.Run(name, func(b *testing.B) {
		began, requests, operator := time.Now(), c.counted("hawser-operator"), c.operator
		_, before := usage(operator)
		if work(b); c.operator != operator {
			before = 0
		}
		peak, cpu := usage(c.operator)
		report(b, began, cpu-before, peak, c.counted("hawser-operator")-requests)
	})
}

// awaitRequests starts to count, and returns a function that waits for so many requests of a method and a resource.
func (c *cluster) awaitRequests(key string, count int) func(*testing.B) {
	before := c.counted(key)
	return func(b *testing.B) {
		await(b, fmt.Sprint(count, " of ", key), func() bool { return c.counted(key)-before >= count })
	}
}

func fetch(url string) string {
	request, _ := http.NewRequest(http.MethodGet, url, nil)
	request.Header.Set(adminapi.MetricsTokenHeader, token)
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return ""
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	return string(text)
}

// notDue is a daily time that came just before the newest backups.
func (c *cluster) notDue() string {
	return c.world.began.Add(-3 * time.Hour).UTC().Format("4 15 * * *")
}

// timeOperator times the plugin too, since status asks the operator.
func (c *cluster) timeOperator(b *testing.B) {
	w := c.world
	refreshed := c.awaitRequests("PATCH pods", w.nodes+1)
	c.restart(b, c.notDue(), 2, "--failover", "--after=0s", "--probe-port=9", "--max-standby-lag=2m")
	c.measure(b, "start", func(b *testing.B) {
		await(b, "the first pass", func() bool { return strings.Contains(fetch(backupsURL+"/metrics"), "backup_overdue_s") })
		refreshed(b) // each of the driver's pods is told of the new certificates
	})
	c.measure(b, "checks", func(b *testing.B) {
		await(b, "a check of each volume", func() bool {
			checked, _ := os.ReadFile("/run/checked")
			return len(checked) >= len(w.backups)-w.older
		})
	})
	c.timePlugin(b)
	// The heartbeats start only now, since they would take a fifth of a small machine from the API server's other work.
	beating, stop := context.WithCancel(b.Context())
	defer stop()
	renewLeases(beating, c.api, w.nodes)
	began := time.Now()
	c.measure(b, "idle", func(b *testing.B) {
		for range 2 {
			time.Sleep(30 * time.Second)
			if !strings.Contains(fetch(mainURL+"/metrics")+fetch(backupsURL+"/metrics"), "hawser_claim_info{") {
				b.Fatal("the operator gives no metrics")
			}
		}
	})
	var promoted func(*testing.B)
	b.Run("failover", func(b *testing.B) {
		time.Sleep(time.Until(began.Add(45 * time.Second))) // the operator must first trust the network again
		c.measure(b, "fence", func(b *testing.B) {
			moved := c.awaitRequests("DELETE pods", w.toMove)
			promoted = c.awaitRequests("POST secrets", w.toPromote)
			lost := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionUnknown, LastTransitionTime: metav1.Now()}
			_, err := kube.MergePatch(b.Context(), c.api.CoreV1().Nodes(), nodeName(failingNode),
				kube.Fields{"status": kube.Fields{"conditions": []any{lost}}}, "status")
			harness.Must(b, err)
			moved(b)
		})
		c.measure(b, "promote", promoted) // until each pod's promotion has its journal
	})
}

func (c *cluster) timeSchedules(b *testing.B) {
	c.measure(b, "prune", func(b *testing.B) {
		pruned := c.awaitRequests("DELETE volumesnapshotcontents", c.world.older)
		c.restart(b, c.notDue(), 1)
		pruned(b)
	})
	c.measure(b, "due", func(b *testing.B) {
		started := c.awaitRequests("POST volumesnapshots", c.world.reachable)
		c.restart(b, "* * * * *", 2)
		started(b)
	})
}
