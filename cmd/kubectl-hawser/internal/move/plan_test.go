package move

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/property"
)

const claimName = "data-db-2"

// objects are by their names. test/cluster makes moves on a real Kubernetes.
func objects() map[string]string {
	return map[string]string{
		claimName: `{kind: PersistentVolumeClaim, metadata: {namespace: ns, name: data-db-2}, spec: {volumeName: pv1},
			status: {phase: Bound}}`,
		"pv1": `{kind: PersistentVolume, metadata: {name: pv1}, spec: {storageClassName: old, capacity: {storage: 1Gi},
			csi: {driver: other, volumeAttributes: {" Encrypted": "TRUE"}}}}`,
		"plain":  `{kind: StorageClass, metadata: {name: plain}, parameters: {encrypted: "false"}}`,
		"sealed": `{kind: StorageClass, metadata: {name: sealed}, parameters: {encrypted: "true"}}`,
		"n1":     `{kind: Node, metadata: {name: n1, labels: {at: n1}}}`,
		"n2":     `{kind: Node, metadata: {name: n2}}`,
		"room": `{kind: CSIStorageCapacity, metadata: {namespace: hawser, name: room},
			storageClassName: sealed, capacity: 2Gi, nodeTopology: {matchLabels: {at: n1}}}`,
		"db": `{kind: StatefulSet, metadata: {name: db, namespace: ns}, spec: {replicas: 3}}`,
		"db-2": `{kind: Pod, metadata: {name: db-2, namespace: ns,
			ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: db, controller: true}]},
			spec: {nodeName: n1, volumes: [{persistentVolumeClaim: {claimName: data-db-2}}]}}`,
	}
}

// planned is what a move without --apply prints, and creates in a dry run.
type planned struct {
	out     string
	err     error
	created map[string][]byte
}

// edit replaces some text in one of the objects.
type edit struct{ object, old, new string }

func plan(t *testing.T, target Target, edits ...edit) planned {
	all, created := objects(), map[string][]byte{}
	for _, e := range edits {
		if !strings.Contains(all[e.object], e.old) {
			t.Fatalf("%s has no %q", e.object, e.old)
		}
		all[e.object] = strings.Replace(all[e.object], e.old, e.new, 1)
	}
	var out bytes.Buffer
	server := fakeapi.New(t, slices.Collect(maps.Values(all))...)
	server.Before = func(r fakeapi.Request) error {
		if r.IsWrite() {
			t.Errorf("a plan sent %s %s", r.Verb, r.Key())
		} else if r.DryRun {
			created[r.Resource] = r.Body
		}
		return nil
	}
	command := Command{API: server.Client(), Namespace: "ns", Claims: []string{claimName}, Target: target}
	command.Stdout, command.Image = &out, "i"
	err := command.Run(t.Context())
	return planned{out.String(), err, created}
}

type planCase struct {
	target Target
	edits  []edit
}

var (
	sealed        = Target{Class: "sealed"}
	withAttribute = edit{claimName, "volumeName: pv1", "volumeName: pv1, volumeAttributesClassName: slow"}
)

func metadata(text string) []edit {
	return []edit{{claimName, "name: data-db-2", "name: data-db-2, " + text}}
}

func TestAPlanSaysWhatToDo(t *testing.T) {
	for want, c := range map[string]planCase{
		"kubectl -n ns scale --replicas=2 statefulset/db": {target: Target{Class: "sealed", Node: "n1"}},
		"scale --replicas=1 statefulset/db": {
			sealed, []edit{{"db", "replicas: 3", "ordinals: {start: 1}"}},
		},
		"kubectl -n ns delete pod db-2\n": {
			sealed, []edit{{"db-2", "kind: StatefulSet, name: db", "kind: ReplicaSet, name: 'a; reboot'"}},
		},
		"Nothing was changed": {target: Target{Class: "plain", AllowPlaintext: true}},
		"already":             {target: Target{Node: "n2"}},
		"can be used there": {Target{Node: "n1"}, []edit{{"pv1", "csi:", `nodeAffinity: {required:
			{nodeSelectorTerms: [{matchExpressions: [{key: at, operator: Exists}]}]}}, csi:`}}},
		"to   a new volume": {
			sealed, metadata("finalizers: [snapshot.storage.kubernetes.io/pvc-as-source-protection]"),
		},
	} {
		if got := plan(t, c.target, c.edits...); got.err != nil || !strings.Contains(got.out, want) {
			t.Errorf("%+v: got %q and %v, want %q", c, got.out, got.err, want)
		}
	}
}

func TestAPlanRefusesWhatCannotWork(t *testing.T) {
	const deleting = "persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}"
	ownTemplate := edit{"db", "replicas: 3",
		"volumeClaimTemplates: [{metadata: {name: data}, spec: {resources: {requests: {storage: 1Gi}}}}]"}
	for want, c := range map[string]planCase{
		"give --allow-plaintext":              {target: Target{Class: "plain"}},
		"room for 2.0Gi on its emptiest node": {target: Target{Class: "sealed", Size: "3Gi"}},
		"room for 0.0Ki on n2":                {target: Target{Class: "sealed", Node: "n2"}},
		"kubectl hawser status says why":      {target: Target{Class: "sealed", Node: "n2"}},
		"kubectl get storageclass":            {target: Target{Class: "seald"}},
		`no node "n3"`:                        {target: Target{Node: "n3"}},
		"not a size":                          {target: Target{Class: "sealed", Size: "3GB"}},
		"--to-class or --to-node":             {},
		"example.com/keep":                    {sealed, metadata("finalizers: [example.com/keep]")},
		"ephemeral":                           {sealed, metadata("ownerReferences: [{kind: Pod, controller: true}]")},
		"ends with the pod":                   {sealed, metadata("ownerReferences: [{kind: Pod, name: db-2}]")},
		"data-db-2 --abort":                   {sealed, metadata("finalizers: [csi.hawser.io/move]")},
		"being deleted":                       {sealed, metadata("deletionTimestamp: 2026-01-01T00:00:00Z")},
		`"whenScaled":"Retain"`:               {sealed, []edit{{"db", "replicas: 3", deleting}}},
		"give --attributes-class":             {sealed, []edit{withAttribute}},
		"would make an empty claim":           {Target{Class: "sealed", Size: "512Mi"}, []edit{ownTemplate}},
	} {
		if got := plan(t, c.target, c.edits...); got.err == nil || !strings.Contains(got.err.Error(), want) {
			t.Errorf("%+v: got %q and %v, want a refusal with %q", c, got.out, got.err, want)
		}
	}
}

func TestTheNewVolumeHasTheClaimsAttributesClass(t *testing.T) {
	sameDriver := edit{"sealed", "parameters", "provisioner: other, parameters"}
	for want, c := range map[string]planCase{
		"slow": {sealed, []edit{withAttribute, sameDriver}},
		"fast": {Target{Class: "sealed", Attributes: "fast"}, []edit{withAttribute}},
		"":     {Target{Class: "sealed", Attributes: "none"}, []edit{withAttribute}},
	} {
		var draft corev1.PersistentVolumeClaim
		got := plan(t, c.target, c.edits...)
		if err := cmp.Or(got.err, json.Unmarshal(got.created["persistentvolumeclaims"], &draft)); err != nil {
			t.Fatal(err)
		}
		if class := ptr.Deref(draft.Spec.VolumeAttributesClassName, ""); class != want {
			t.Errorf("%+v: got %q, want %q", c.target, class, want)
		}
	}
}

func TestTheDraftOfALocalClassThatBindsAtOnceNamesItsNode(t *testing.T) {
	class := func(driver, mode string) []edit {
		fields := "provisioner: " + driver + ", volumeBindingMode: " + mode
		return []edit{{"plain", "parameters", fields + ", parameters"}}
	}
	anywhere, there := Target{Class: "plain", AllowPlaintext: true}, Target{Class: "plain", AllowPlaintext: true}
	there.Node = "n2"
	for _, c := range []struct {
		planCase
		want string
	}{
		{planCase{there, class("local.csi.hawser.io", "Immediate")}, "n2"},
		{planCase{anywhere, class("local.csi.hawser.io", "Immediate")}, "n1"},
		{planCase{there, class("local.csi.hawser.io", "WaitForFirstConsumer")}, ""},
		{planCase{there, class("csi.hawser.io", "Immediate")}, ""},
	} {
		var draft corev1.PersistentVolumeClaim
		got := plan(t, c.target, c.edits...)
		if err := cmp.Or(got.err, json.Unmarshal(got.created["persistentvolumeclaims"], &draft)); err != nil {
			t.Fatal(err)
		}
		if node := draft.Annotations["volume.kubernetes.io/selected-node"]; node != c.want {
			t.Errorf("%+v: got %q", c, node)
		}
	}
}

func member(claim string) *cutover.Member {
	m := &cutover.Member{State: rebind.State{Saved: &corev1.PersistentVolumeClaim{}}}
	m.Saved.Name = claim
	return m
}

// Kubelet relabels a volume unless the pod's volume is read-only; a read-only mount is not enough.
func TestTheSenderReadsTheVolumeUnderTheLabelThatItHas(t *testing.T) {
	labelled := `{securityContext: {seLinuxOptions: {level: "s0:c1,c2"}}`
	for spec, want := range map[string]string{
		"{}":                                "s0:c0.c1023",
		labelled + "}":                      "s0:c1,c2",
		"{containers: [" + labelled + "}]}": "s0:c1,c2",
	} {
		var user corev1.Pod
		if err := yaml.Unmarshal([]byte(spec), &user.Spec); err != nil {
			t.Fatal(err)
		}
		u := &cutover.Unit{Engine: &cutover.Engine{}}
		u.Members = []*cutover.Member{member("data")}
		sender := copying{&Pods{}, u}.sender(u.Members[0], firstPass, []corev1.Pod{user}).Spec
		options := ptr.Deref(ptr.Deref(sender.SecurityContext, corev1.PodSecurityContext{}).SELinuxOptions,
			corev1.SELinuxOptions{})
		if readOnly := sender.Volumes[1].PersistentVolumeClaim.ReadOnly; !readOnly || options.Level != want {
			t.Errorf("beside %s: read-only is %t, and the level is %q; want %q", spec, readOnly, options.Level, want)
		}
	}
}

func TestEachClaimHasValidNamesOfItsOwn(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		label := `[ab]([ab-]{0,50}[ab])?`
		names := rapid.SliceOfNDistinct(rapid.StringMatching(label+`(\.`+label+`){0,3}`),
			2, 2, rapid.ID).Draw(t, "claims")
		for i, claim := range names {
			names[i] = podName(member(claim), sending, finalPass)
		}
		if problems := validation.IsDNS1123Label(names[0]); len(problems) > 0 || names[0] == names[1] {
			t.Fatal(names, problems)
		}
	})
}
