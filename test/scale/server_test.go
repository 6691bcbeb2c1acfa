//go:build cluster

package scale

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/test/harness"
)

// The addresses are in the benchmark's own network namespace.
const etcdURL, apiURL, token = "http://127.0.0.1:2379", "https://127.0.0.1:6443", "token"

func toolsDir() string {
	cache, _ := os.UserCacheDir()
	return cmp.Or(os.Getenv("HAWSER_CLUSTER_DIR"), filepath.Join(cache, "hawser", "cluster"))
}

// patience is how long any one step may take.
var patience time.Duration

func await(b *testing.B, what string, done func() bool) {
	b.Helper()
	for began := time.Now(); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Since(began) > patience {
			b.Fatal("gave up waiting for", what)
		}
	}
}

// daemon runs a program until the benchmark ends, or until stop. A failed benchmark shows the end of its log.
func daemon(b *testing.B, cmd *exec.Cmd) (stop func()) {
	log, err := os.Create(filepath.Join(b.TempDir(), "log"))
	harness.Must(b, err)
	cmd.Stdout, cmd.Stderr = log, log
	harness.Must(b, cmd.Start())
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	b.Cleanup(func() {
		stop()
		if text, _ := os.ReadFile(log.Name()); b.Failed() {
			fmt.Printf("%s:\n%s\n", cmd.Path, text[max(0, len(text)-3000):])
		}
		log.Close()
	})
	return stop
}

// startAPIServer writes the objects straight into etcd, which is many times faster than creating them, and lets them
// have a status and a past. No controller runs.
func startAPIServer(b *testing.B, objects []object) *rest.Config {
	dir, tool := b.TempDir(), func(name string) string { return filepath.Join(toolsDir(), "bin", name) }
	daemon(b, exec.Command(tool("etcd"), "--data-dir", dir+"/etcd", "--max-txn-ops", "500", "--logger", "zap",
		"--max-request-bytes", "10000000", "--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL))
	await(b, "etcd", func() bool { return store(nil) == nil })
	for some := range slices.Chunk(objects, 500) {
		harness.Must(b, store(some))
	}
	files := harness.SecretDir(b, map[string]string{"tokens": token + ",admin,admin,system:masters"})
	harness.Must(b, exec.Command("openssl", "genrsa", "-out", files+"/key", "2048").Run())
	daemon(b, exec.Command(tool("kube-apiserver"), "--etcd-servers", etcdURL, "--cert-dir", dir,
		"--bind-address", "127.0.0.1", "--advertise-address", "192.0.2.1", "--endpoint-reconciler-type", "none",
		"--service-cluster-ip-range", "10.96.0.0/24", "--token-auth-file", files+"/tokens", "--authorization-mode", "RBAC",
		"--disable-admission-plugins", "ServiceAccount", "--service-account-issuer", "https://api.test",
		"--service-account-key-file", files+"/key", "--service-account-signing-key-file", files+"/key"))
	config := &rest.Config{Host: apiURL, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}
	api, err := kube.NewClient(config)
	harness.Must(b, err)
	get := func(path string) func() bool {
		return func() bool {
			return api.CoreV1().RESTClient().Get().RequestURI(path).Do(b.Context()).Error() == nil
		}
	}
	await(b, "the API server", get("/readyz"))
	for _, resource := range []string{"volumesnapshotclasses", "volumesnapshots", "volumesnapshotcontents"} {
		text, err := os.ReadFile(filepath.Join(toolsDir(), "snapshots", snapshotv1.GroupName+"_"+resource+".yaml"))
		harness.Must(b, err)
		harness.Must(b, api.CoreV1().RESTClient().Post().AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").
			SetHeader("Content-Type", "application/yaml").Body(text).Do(b.Context()).Error())
		await(b, "the cache of "+resource,
			get("/apis/snapshot.storage.k8s.io/v1/"+resource+"?resourceVersion=0&labelSelector=none"))
	}
	return config
}

func init() {
	if err := snapshotv1.AddToScheme(scheme.Scheme); err != nil {
		panic(err)
	}
}

// store writes objects as the API server would, in one transaction.
func store(objects []object) error {
	var puts []any
	for _, o := range objects {
		key, value, err := encode(o)
		if err != nil {
			return err
		}
		puts = append(puts, kube.Fields{"requestPut": kube.Fields{"key": []byte(key), "value": value}})
	}
	body, err := json.Marshal(kube.Fields{"success": puts})
	if err != nil {
		return err
	}
	reply, err := http.Post(etcdURL+"/v3/kv/txn", "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if text, _ := io.ReadAll(reply.Body); reply.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd: %s", text)
	}
	return nil
}

// managed has the managedFields of each kind, which are about half of a real object.
var managed = map[string][]metav1.ManagedFieldsEntry{}

func encode(o object) (key string, value []byte, _ error) {
	kinds, _, err := scheme.Scheme.ObjectKinds(o)
	if err != nil {
		return "", nil, err
	}
	kind := kinds[0]
	o.GetObjectKind().SetGroupVersionKind(kind)
	if managed[kind.Kind] == nil {
		whole, err := runtime.DefaultUnstructuredConverter.ToUnstructured(o)
		if err != nil {
			return "", nil, err
		}
		metadata := kube.Fields{"labels": o.GetLabels(), "annotations": o.GetAnnotations()}
		parts := map[string]any{"metadata": metadata, "spec": whole["spec"], "status": whole["status"]}
		for name, part := range parts {
			text, _ := json.Marshal(kube.Fields{name: part})
			var tree any
			entry := metav1.ManagedFieldsEntry{
				Manager: "manager-of-" + name, Operation: metav1.ManagedFieldsOperationUpdate, FieldsType: "FieldsV1",
				APIVersion: kind.GroupVersion().String(), Time: new(o.GetCreationTimestamp()), FieldsV1: &metav1.FieldsV1{},
			}
			_ = json.Unmarshal(text, &tree)
			text, _ = json.Marshal(fieldsOf(tree))
			_ = entry.FieldsV1.UnmarshalJSON(text)
			managed[kind.Kind] = append(managed[kind.Kind], entry)
		}
	}
	o.SetManagedFields(managed[kind.Kind])
	plural, _ := meta.UnsafeGuessKindToResource(kind)
	resource := strings.Replace(plural.Resource, "nodes", "minions", 1)
	if kind.Group == snapshotv1.GroupName {
		value, err = json.Marshal(o)
		resource = kind.Group + "/" + resource
	} else {
		value, err = runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), o)
	}
	return path.Join("/registry", resource, o.GetNamespace(), o.GetName()), value, err
}

// fieldsOf returns the fields of a value, in the form of managedFields. No manager owns a pod's node.
func fieldsOf(value any) kube.Fields {
	fields := kube.Fields{}
	switch value := value.(type) {
	case map[string]any:
		for name, inner := range value {
			fields["f:"+name] = fieldsOf(inner)
		}
		delete(fields, "f:nodeName")
	case []any:
		for i, inner := range value {
			fields[fmt.Sprintf(`k:{"name":"item-%d"}`, i)] = fieldsOf(inner)
		}
	}
	return fields
}

// renewLeases plays the kubelets of all but the lost and the failing node, until ctx ends.
func renewLeases(ctx context.Context, api kube.Client, nodes int) {
	for node := failingNode + 1; node < nodes; node++ {
		go func() {
			const every = 10 * time.Second
			for pause := every * time.Duration(node) / time.Duration(nodes); poll.Sleep(ctx, pause); pause = every {
				_, _ = kube.MergePatch(ctx, api.CoordinationV1().Leases("kube-node-lease"), nodeName(node),
					kube.Fields{"spec": kube.Fields{"renewTime": metav1.NowMicro()}})
			}
		}()
	}
}
