package placement

import (
	"testing"

	"sigs.k8s.io/yaml"
)

func parse[T any](t *testing.T, text string) (object T) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(text), &object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestANodeFitsIfTheSchedulerWouldAcceptThePod(t *testing.T) {
	const gpu = "{key: gpu, value: big, effect: NoSchedule}"
	requires := func(terms string) string {
		return "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [" + terms + "]}}}"
	}
	matches := func(expressions string) string { return requires("{matchExpressions: [" + expressions + "]}") }
	for _, c := range []struct {
		taints, pod string
		fits, open  bool
	}{
		{"", "nodeSelector: {disk: fast}", true, true},
		{"", "nodeSelector: {disk: fast, rack: a}", false, true},
		{"", matches("{key: disk, operator: NotIn, values: [fast]}"), false, true},
		{"", matches("{key: rack, operator: NotIn, values: [a]}, {key: disk, operator: Exists}"), true, true},
		{"", matches("{key: disk, operator: DoesNotExist}"), false, true},
		{"", matches("{key: cores, operator: Gt, values: ['7']}, {key: cores, operator: Lt, values: ['10']}"), true, true},
		{"", matches("{key: disk, operator: Lt, values: ['7']}"), false, true},
		{"", requires("{}, {matchFields: [{key: metadata.name, operator: In, values: [a]}]}"), false, true},
		{"", requires("{}, {matchFields: [{key: metadata.name, operator: In, values: [b]}]}"), true, true},
		{gpu, "", false, true},
		{gpu, "tolerations: [{key: gpu, value: small}, {key: gpu, operator: Exists, effect: NoExecute}]", false, true},
		{gpu, "tolerations: [{key: gpu, value: big}]", true, true},
		{gpu, "tolerations: [{operator: Exists}]", true, true},
		{"{key: gpu, effect: PreferNoSchedule}", "", true, true},
		{"{key: node.kubernetes.io/unschedulable, effect: NoSchedule}", "", true, false},
	} {
		node := parse[nodeObject](t, "{metadata: {name: b, labels: {disk: fast, cores: '8'}}, spec: {taints: ["+c.taints+"]}}")
		got := meritOf(node, nodeObject{}, []podObject{parse[podObject](t, "spec: {"+c.pod+"}")})
		if got.fits != c.fits || got.open != c.open {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}
