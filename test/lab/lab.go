// Package lab gives tests real storage servers, and QEMU guests whose kernel can use them.
//
// The tests of a package run natively, rooted in a Debian tree that has the servers' tools, on a
// private network with no route out. Servers and guests start when first asked for and serve the
// package's tests one after another. Each package has a lab of its own, so packages run side by side.
// The directory /lab is shared by the tests and the guests.
package lab

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/harness"
)

// Where the tests and the native servers are, as guests see them. Name resolves to IP.
const (
	Name     = "lab"
	IP       = "192.0.2.1"
	SecondIP = "198.51.100.1"
	IPv6     = "2001:db8::1"
)

// PeerVariable may name a static binary of csi-driver-nfs for benchmarks, which guests then have as the program peer.
const PeerVariable = "HAWSER_NFS_PEER"

const imagesVariable = "HAWSER_LAB_IMAGES"

// Main is a lab package's TestMain. It builds the programs, given as paths from the module's root,
// and puts them on the PATH of the tests and the guests beside hawser.
func Main(m *testing.M, programs ...string) {
	run(m, func(scratch string) error { return prepare(scratch, programs) })
}

// MainWithVault is Main for a package that starts Vault, which is too large to give to every lab.
func MainWithVault(m *testing.M) {
	run(m, func(scratch string) error {
		if err := prepare(scratch, nil); err != nil {
			return err
		}
		dir, err := script(filepath.Join(scratch, "lab/scripts/vault.sh"))
		return errors.Join(err, os.Setenv("HAWSER_LAB_VAULT", dir))
	})
}

// MainWithPostgres is Main for a package whose guests unpack this machine's PostgreSQL from /lab/postgres.tar.
func MainWithPostgres(m *testing.M) {
	run(m, func(scratch string) error {
		if err := prepare(scratch, nil); err != nil {
			return err
		}
		_, err := script(filepath.Join(scratch, "lab/scripts/postgres.sh"), filepath.Join(scratch, "lab/postgres.tar"))
		return err
	})
}

func run(m *testing.M, prepare func(scratch string) error) {
	harness.Sandbox{
		Namespaces: unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC, Prepare: prepare, Enter: enter,
	}.Main(m)
}

// prepare does all that needs the machine's network or its Go.
func prepare(scratch string, programs []string) error {
	source, err := harness.Root()
	if err != nil {
		return err
	}
	scripts, bin := filepath.Join(source, "test/lab/scripts"), filepath.Join(scratch, "lab/bin")
	images, err := script(filepath.Join(scripts, "build.sh"))
	if err := cmp.Or(err, os.MkdirAll(bin, 0o755), os.CopyFS(filepath.Join(scratch, "lab/scripts"), os.DirFS(scripts))); err != nil {
		return err
	}
	if prebuilt := os.Getenv(harness.BinaryVariable); prebuilt != "" {
		_, err = script("cp", prebuilt, filepath.Join(bin, "hawser"))
	} else {
		programs = append(programs, "./cmd/hawser")
	}
	if peer := os.Getenv(PeerVariable); peer != "" && err == nil {
		_, err = script("cp", peer, filepath.Join(bin, "peer"))
	}
	for _, program := range append(programs, "./test/lab/agent", "./cmd/hawser-backup", "./cmd/hawser-watchdog") {
		err = errors.Join(err, harness.BuildStatic(program, filepath.Join(bin, filepath.Base(program))))
	}
	for _, release := range harness.Releases {
		server, buildErr := release.Server()
		err = cmp.Or(err, buildErr, os.CopyFS(filepath.Join(bin, string(release)), os.DirFS(filepath.Dir(server))))
	}
	return errors.Join(err, os.Setenv(imagesVariable, images))
}

func enter(scratch string) (string, error) {
	source, sourceErr := harness.Root()
	dir, dirErr := os.Getwd()
	if err := cmp.Or(sourceErr, dirErr); err != nil {
		return "", err
	}
	tree, boot, _ := strings.Cut(os.Getenv(imagesVariable), "\n")
	if _, err := script(filepath.Join(scratch, "lab/scripts/sandbox.sh"), tree, boot, source, scratch); err != nil {
		return "", err
	}
	flag.Parse()
	return "/var/tmp", errors.Join(
		unix.Chroot(filepath.Join(scratch, "root")),
		os.Chdir("/src"+strings.TrimPrefix(dir, source)),
		flag.Set("test.testlogfile", ""), // It is out of reach now; go test then caches no result.
		os.Setenv("PATH", "/usr/local/bin:/usr/sbin:/usr/bin"),
		os.Setenv("TMPDIR", "/tmp"),
		os.Setenv(harness.ReleasesVariable, "/usr/local/bin"),
		os.Setenv(harness.BinaryVariable, "/usr/local/bin/hawser"),
	)
}

func script(name string, args ...string) (string, error) {
	cmd := exec.Command(name, args...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return strings.TrimSpace(string(out)), nil
}

// needLab keeps servers and firewall rules off the machine's own network.
func needLab(t testing.TB) {
	t.Helper()
	harness.NeedRoot(t)
	if os.Getenv(imagesVariable) == "" {
		t.Fatal("this package's TestMain must call lab.Main")
	}
}

// tail returns the end of a log.
func tail(path string) string {
	text, _ := os.ReadFile(path)
	return string(text[max(0, len(text)-4*harness.KiB):])
}
