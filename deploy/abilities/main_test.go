package main

import (
	"errors"
	"os"
	"testing"
)

func TestTheChartHasWhatTheAdaptersState(t *testing.T) {
	want, err := generate("../helm/hawser/backends.yaml")
	got, readErr := os.ReadFile("../helm/hawser/abilities.yaml")
	if err := errors.Join(err, readErr); err != nil || string(got) != want {
		t.Errorf("abilities.yaml is out of date; run make manifests (%v)", err)
	}
}
