//go:build cluster

package cluster

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/all"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

// everyBackend gives the config of each driver, as the chart renders it from testdata/every-backend.yaml.
func everyBackend(t *testing.T) map[string]config.Config {
	t.Helper()
	objects := render(t, readFile(t, "testdata/every-backend.yaml"))
	configs := map[string]config.Config{}
	for driver, name := range map[string]string{"local.csi.hawser.io": "hawser-local", "csi.hawser.io": "hawser-network"} {
		parsed, err := config.Parse([]byte(find(objects, "ConfigMap", name).Data["config.yaml"]))
		check(t, err)
		configs[driver] = parsed
	}
	return configs
}

// open opens a store with its adapter, and gives what the adapter thinks of its keys.
func open(t *testing.T, store config.Store) (backends.Store, error) {
	t.Helper()
	keys := params.New(store)
	keys.Has("secretDir")
	for _, backend := range all.Backends() {
		if backend.Name == keys.String("backend", "") {
			opened := backend.Open(backends.Env{Store: "store", Node: "node", Dir: t.TempDir()}, keys)
			return opened, keys.Err()
		}
	}
	t.Fatalf("no adapter has the store %v", store)
	return nil, nil
}

func TestChartSchemaHasEachAdaptersKeys(t *testing.T) {
	var schema struct {
		Definitions map[string]struct{ Properties map[string]struct{} }
	}
	check(t, yaml.Unmarshal([]byte(readFile(t, chart+"/values.schema.json")), &schema))

	// An adapter lists its keys when it meets one that it does not know. Which it lists may depend on the others.
	accepted := map[string]map[string]bool{}
	for _, backend := range all.Backends() {
		accepted[backend.Name] = map[string]bool{}
	}
	accepted["local"]["nodes"] = true // which the driver reads
	for _, parsed := range everyBackend(t) {
		for _, keys := range parsed.Stores {
			keys["unheardOf"] = "1"
			_, err := open(t, keys)
			_, list, _ := strings.Cut(strings.TrimSuffix(err.Error(), ")"), "accepted keys: ")
			for key := range strings.SplitSeq(list, ", ") {
				if key, _, _ = strings.Cut(key, "."); key != "backend" && key != "secretDir" {
					accepted[keys["backend"]][key] = true
				}
			}
		}
	}
	for backend, keys := range accepted {
		got, want := slices.Sorted(maps.Keys(schema.Definitions[backend].Properties)), slices.Sorted(maps.Keys(keys))
		if len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("%s: the schema has the keys %v and the adapter %v", backend, got, want)
		}
	}
}
