package manifest

import (
	"bytes"
	"io"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

const (
	plain = `kind: PersistentVolume
metadata:
  name: "007"
  labels: {since: "2024-01-02", "1": "1.10", backup: "no"}
spec:
  iscsi: {iqn: iqn.a, lun: 3, readOnly: true}
`
	compact = `{"kind": "PersistentVolume", "metadata": {"name": "007",
	"labels": {"since": "2024-01-02", "1": "1.10", "backup": "no"}},
	"spec": {"iscsi": {"iqn": "iqn.a", "lun": 3, "readOnly": true}}}`
)

func TestEverySpellingReadsAlike(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	if err != nil {
		t.Fatal(err)
	}
	wantMeta := metav1.ObjectMeta{Name: "007",
		Labels: map[string]string{"since": "2024-01-02", "1": "1.10", "backup": "no"}}
	wantSource := corev1.ISCSIPersistentVolumeSource{IQN: "iqn.a", Lun: 3, ReadOnly: true}
	for name, text := range map[string]string{
		"plain":           plain,
		"no quotes":       strings.ReplaceAll(plain, `"`, ""),
		"more quotes":     strings.NewReplacer("3", `"3"`, "true", `"True"`).Replace(plain),
		"yes":             strings.Replace(plain, "true", "yes", 1),
		"Notepad":         "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"),
		"PowerShell":      utf16,
		"empty documents": "# volumes\n---\n---\n" + plain + "...\n--- # end\n",
		"given twice":     plain + "---\n" + plain,
		"merged": "kind: ConfigMap\ndata: &base {lun: 9, readOnly: on}\n---\n" +
			strings.Replace(plain, "readOnly: true", "<<: *base", 1),
		"an old server's": strings.Replace(plain, "  labels", "  clusterName: \"\"\n  labels", 1) +
			"status: {age: 3}\n",
		"a retyped time": strings.Replace(plain, "  labels", "  creationTimestamp: 2021-03-04 05:06\n  labels", 1),
		"JSON":           compact,
		"JSON stream":    `{"kind": "Secret"}` + compact + "\n" + `{"kind": "Service"}`,
		"JSON array":     "[" + compact + "]",
		"nested Lists": `{"kind": "List", "items": [{"kind": "List"}, {"kind": "List", "items": [` + compact +
			"]}]}",
		"typed list": `{"kind": "PersistentVolumeList", "items": [` +
			strings.Replace(compact, `"kind": "PersistentVolume",`, "", 1) + "]}",
	} {
		var o Objects
		if err := o.Read(strings.NewReader(text)); err != nil {
			t.Errorf("%s: %v", name, err)
		} else if len(o.Volumes) != 1 || !reflect.DeepEqual(o.Volumes[0].ObjectMeta, wantMeta) ||
			!reflect.DeepEqual(*o.Volumes[0].Spec.ISCSI, wantSource) {
			t.Errorf("%s: got %v", name, o.Volumes)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"":                           "holds no Kubernetes objects",
		"NAME  CAPACITY\ndb  canary": "line 1: not a Kubernetes object",
		"a: b\n\tc: canary":          "not valid YAML or JSON: yaml: line 2",
		compact[:len(compact)-1]:     "not valid YAML or JSON",
		plain + plain:                "a line of --- goes between",
		"kind: List\nitems: canary":  "line 2: not a Kubernetes object",
		"kind: StorageClass":         "has no metadata.name",
		"kind: StorageClass\nmetadata: {name: A b}": "must be lower-case",
		"kind: persistentvolume":                    `spell the kind "PersistentVolume"`,

		plain + "  accessModes: [ReadWrite]":                  `"ReadWrite" on line 7 is not one of ReadWriteOnce`,
		plain + "  capacity: {storage: 10GB}":                 "such as 10Gi",
		strings.Replace(plain, "lun", "LUN", 1):               "unknown field spec.iscsi.LUN",
		strings.Replace(plain, "true", "maybe", 1):            "line 6 has no truth value",
		strings.Replace(plain, "3", "N/A", 1):                 "line 6 needs a whole number",
		strings.Replace(plain, "3", "null", 1):                "the lun on line 6 is empty",
		"kind: StorageClass.":                                 "check its spelling",
		plain + "---\n" + strings.Replace(plain, "3", "4", 1): `line 8: PersistentVolume: "007" is given twice`,
	} {
		err := new(Objects).Read(strings.NewReader(text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "canary") {
			t.Errorf("%q: got %v, want %q and none of the text", text, err, want)
		}
	}
}

func TestJSONEscapes(t *testing.T) {
	var o Objects
	err := o.Read(strings.NewReader(`{"kind": "StorageClass", "metadata": {"name": "a"}, "provisioner": ` +
		`"\ud83d\ude00 \\ud83d\u00e9\/"}`))
	if err != nil || o.Classes[0].Provisioner != `😀 \ud83dé/` {
		t.Errorf("got %v, %v", o.Classes, err)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestInputPastTheLimitIsRefused(t *testing.T) {
	if err := new(Objects).Read(io.MultiReader(strings.NewReader(plain), endless{})); err == nil ||
		!strings.Contains(err.Error(), "32 MiB") {
		t.Errorf("got %v, want the limit", err)
	}
}

func TestVolumesOfNestedTemplatesAreFound(t *testing.T) {
	var o Objects
	err := o.Read(strings.NewReader(`{kind: CronJob, metadata: {name: backup},
		spec: {jobTemplate: {spec: {template: {spec: {volumes: [{name: v, portworxVolume: {volumeID: 12}}]}}}}}}`))
	if err != nil || len(o.Workloads) != 1 || len(o.Workloads[0].Volumes) != 1 ||
		o.Workloads[0].Volumes[0].PortworxVolume.VolumeID != "12" {
		t.Errorf("got %v, %v", o.Workloads, err)
	}
}

func TestAnyTextSurvivesWritingAndReading(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		path := rapid.OneOf(rapid.StringMatching(`[ -~\n\té😀]*`),
			rapid.StringMatching(`[0-9.eE_x:-]{1,8}|~|null|no`)).Draw(t, "path")
		pv := &corev1.PersistentVolume{TypeMeta: metav1.TypeMeta{Kind: "PersistentVolume"},
			ObjectMeta: metav1.ObjectMeta{Name: "a"}}
		pv.Spec.NFS = &corev1.NFSVolumeSource{Path: path}
		var text bytes.Buffer
		var o Objects
		if err := Write(&text, []runtime.Object{pv}); err != nil {
			t.Fatal(err)
		}
		if err := o.Read(&text); err != nil || o.Volumes[0].Spec.NFS.Path != path {
			t.Fatalf("got %v, %v", o.Volumes, err)
		}
	})
}
