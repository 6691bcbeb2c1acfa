package main

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/mirror"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestAReceiverCatchesUpAndMakesItsFinalPassOnlyOnceItsGateOpens(t *testing.T) {
	from, to, dir := t.TempDir(), t.TempDir(), t.TempDir()
	write := func(dir, name, text string) {
		harness.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	expect := func(want string) {
		t.Helper()
		if got, err := os.ReadFile(filepath.Join(to, "file")); string(got) != want {
			t.Fatalf("got %q and %v, want %q", got, err, want)
		}
	}
	key, keyErr := mover.NewKey()
	config, configErr := mover.TLS(key)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Must(t, errors.Join(keyErr, configErr, err))
	write(dir, "key", string(key))
	write(dir, "gate", "")
	write(from, "file", "early")

	ended := make(chan error, 2)
	log, out := io.Pipe()
	receiver := moverCommand()
	receiver.SetOut(out)
	receiver.SetArgs([]string{to, "--final", "--key", dir + "/key", "--after", dir + "/gate", "--from", listener.Addr().String()})
	go func() { ended <- mirror.Send(t.Context(), from, listener, config) }()
	go func() { ended <- errors.Join(receiver.ExecuteContext(t.Context()), out.Close()) }()
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if strings.Contains(lines.Text(), `"waiting":true`) {
			expect("early")
			write(from, "file", "later")
			write(dir, "gate", "open")
		}
	}
	expect("later")
	harness.Must(t, errors.Join(<-ended, <-ended))
}
