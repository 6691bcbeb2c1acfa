package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
)

func TestVersionShowsThePluginsWithoutACluster(t *testing.T) {
	empty := httptest.NewServer(http.NotFoundHandler())
	defer empty.Close()
	for flag, fails := range map[string]bool{"--client": false, "--client=false": true, "--context=absent": true} {
		var out strings.Builder
		cmd := versionCommand()
		cmd.SetOut(&out)
		cmd.SetErr(io.Discard)
		cmd.SetArgs([]string{"--kubeconfig", os.DevNull, "--server", empty.URL, flag})
		if err := cmd.Execute(); (err != nil) != fails || !strings.HasPrefix(out.String(), "plugin: devel\n") {
			t.Errorf("with %s: %v\n%s", flag, err, &out)
		}
	}
}
