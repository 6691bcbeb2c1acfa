//go:build lab

// Package keys_test rotates passphrases and wraps keys with a real Vault, on local images in a guest.
package keys_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func TestMain(m *testing.M) { lab.MainWithVault(m) }

type entries = map[string]string

func storePath(t *testing.T) string { return harness.Dir(t) + "/disk" }

// setup has one store, with further keys if they are given, and encrypts its volumes.
func setup(t *testing.T, storeKeys string) harness.Setup {
	t.Helper()
	guest, store := lab.Node(t, 1), storePath(t)
	guest.AtBoot(t, lab.QuickCryptsetup)
	node := guest.Host()
	node.Env = []string{"PATH=" + harness.Dir(t) + "/bin:/usr/local/bin:/usr/sbin:/usr/bin"}
	return harness.Setup{
		Config: "stores: {disk: {backend: local, path: " + store + ", " + storeKeys + "}}\n",
		Nodes:  []harness.Host{node}, Size: 16 * harness.MiB, Parameters: entries{"encrypted": "true"},
		Leftovers: func() ([]string, error) { return guest.Glob(store + "/.hawser/*/*") },
	}
}

// secretDir is a directory that guests see too.
type secretDir string

func newSecretDir(t *testing.T, secret entries) secretDir {
	dir := secretDir(filepath.Join("/lab", harness.NewName("secret")))
	harness.Must(t, os.Mkdir(string(dir), 0o700))
	dir.set(t, secret)
	return dir
}

func (d secretDir) set(t *testing.T, secret entries) {
	for key, value := range secret {
		file := filepath.Join(string(d), key)
		harness.Must(t, errors.Join(os.WriteFile(file+".new", []byte(value), 0o600), os.Rename(file+".new", file)))
	}
}

// onImage runs a script with the volume's image as $1.
func onImage(t *testing.T, d *harness.Driver, v *harness.Volume, script string, args ...string) string {
	t.Helper()
	image := filepath.Join(storePath(t), strings.TrimPrefix(v.ID, "v1:disk:"))
	return harness.Shell(t, d.Node.Machine, script, append([]string{image}, args...)...)
}

func headerOf(t *testing.T, d *harness.Driver, v *harness.Volume) string {
	t.Helper()
	return onImage(t, d, v, `cryptsetup luksDump --dump-json-metadata "$1"`)
}

func healthOf(t *testing.T, pod *harness.Target) string {
	t.Helper()
	problems, err := pod.Health(t.Context())
	harness.Must(t, err)
	return fmt.Sprint(problems)
}

// killStage kills the driver in a stage, after the first run of cryptsetup whose arguments match a shell pattern.
func killStage(t *testing.T, d *harness.Driver, v *harness.Volume, pattern string) {
	t.Helper()
	node, stub := d.Node.Machine, harness.Dir(t)+"/bin/cryptsetup"
	script := `#!/bin/sh
		case "$*" in ` + pattern + `) ;; *) exec /usr/local/bin/cryptsetup "$@" ;; esac
		/usr/local/bin/cryptsetup "$@"; rm "$0"; exec sleep 600`
	harness.Must(t, errors.Join(node.MkdirAll(filepath.Dir(stub)), node.WriteFile(stub, []byte(script), 0o755)))
	staging := make(chan error, 1)
	go func() { staging <- v.Stage(harness.Once(context.Background()), d.Node) }()
	harness.Eventually(t, func() error {
		if _, err := node.Stat(stub); err == nil {
			return fmt.Errorf("%s has not been reached", pattern)
		}
		return nil
	})
	d.Node.Restart(t)
	harness.WantCode(t, <-staging, codes.Unavailable)
}
