package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"sigs.k8s.io/yaml"
)

func ruleTests(t *testing.T) []string {
	files, err := filepath.Glob("testdata/alerts/*.yaml")
	if err != nil || len(files) == 0 {
		t.Fatalf("found %v: %v", files, err)
	}
	return files
}

func TestAlertsFireWhenTheyShouldAndNotOtherwise(t *testing.T) {
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this test needs promtool, which make test installs")
	}
	if out, err := exec.Command("promtool", append([]string{"test", "rules"}, ruleTests(t)...)...).CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestEachAlertIsTestedFiringAndSilent(t *testing.T) {
	type outcome struct {
		alert string
		fires bool
	}
	tested := map[outcome]bool{}
	for _, file := range ruleTests(t) {
		var suite struct {
			Tests []struct {
				Cases []struct {
					Alertname string
					Expected  []any `json:"exp_alerts"`
				} `json:"alert_rule_test"`
			}
		}
		text, err := os.ReadFile(file)
		if err == nil {
			err = yaml.Unmarshal(text, &suite)
		}
		if err != nil {
			t.Fatal(err)
		}
		for _, test := range suite.Tests {
			for _, c := range test.Cases {
				tested[outcome{c.Alertname, len(c.Expected) > 0}] = true
			}
		}
	}
	for _, alert := range found(t, "helm/hawser/alerts.yaml", `alert: (\w+)`) {
		if !tested[outcome{alert, true}] || !tested[outcome{alert, false}] {
			t.Errorf("%s needs a case in testdata/alerts with exp_alerts, and one without", alert)
		}
	}
}
