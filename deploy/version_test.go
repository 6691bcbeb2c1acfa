package deploy

import (
	"os"
	"regexp"
	"testing"
)

// found returns the first group of each match of a pattern in a file. There must be one.
func found(t *testing.T, path, pattern string) (groups []string) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(string(text), -1) {
		groups = append(groups, match[1])
	}
	if len(groups) == 0 {
		t.Fatalf("%s has nothing like %s", path, pattern)
	}
	return groups
}

func chartVersion(t *testing.T) string {
	t.Helper()
	return found(t, "helm/hawser/Chart.yaml", `^version: (\S+)$`)[0]
}

// The chart's version is its default image tag. Under a released one, nodes would keep the old program.
func TestTheChartsVersionIsNotAReleasedOne(t *testing.T) {
	for _, released := range found(t, "../CHANGELOG.md", `^## (\S+) \([0-9a-f]{7,40}\)`) {
		if chartVersion(t) == released {
			t.Errorf("%s is released; give Chart.yaml the next version", released)
		}
	}
}

func TestEverythingNamesTheChartsVersion(t *testing.T) {
	for path, pattern := range map[string]string{
		"helm/hawser/Chart.yaml":   `^appVersion: (\S+)$`,
		"kubernetes/hawser.yaml":   `image: "hawser:(\S+)"`,
		"../docs/tasks/image.md":   `registry\.example/hawser:([\w.-]+)`,
		"../Dockerfile":            `^ARG VERSION=(\S+)$`,
		"../docs/tasks/install.md": `registry\.example/hawser:([\w.-]+)`,
	} {
		for _, version := range found(t, path, pattern) {
			if want := chartVersion(t); version != want {
				t.Errorf("%s names %s, and the chart is %s", path, version, want)
			}
		}
	}
}
