// Command hawser-watchdog ends the freezes of a driver that has died or hangs.
//
// It is a program of its own because it runs on every node, where a second hawser would take more memory.
package main

import (
	"io"
	"log"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

const usage = `usage: hawser-watchdog [--child] STATE_DIR...

Thaws the filesystems and pods that the drivers with these state directories have frozen, if those drivers die or hang.
It runs until SIGTERM. With --child, as a driver starts it, it runs until its standard input ends.
`

func main() {
	log.SetPrefix("hawser-watchdog: ")
	runtime.GOMAXPROCS(1) // Go keeps caches for each core that it may use
	dirs := os.Args[1:]
	child := len(dirs) > 0 && dirs[0] == "--child"
	if child {
		dirs = dirs[1:]
	}
	if len(dirs) == 0 || slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(dir, "-") }) {
		_, _ = os.Stderr.WriteString(usage)
		os.Exit(2)
	}
	// The terminal or the reader of the log may go with the driver.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE, syscall.SIGTTOU)
	stop := make(chan struct{})
	go func() {
		defer close(stop)
		if child {
			signal.Ignore(syscall.SIGTERM) // systemd sends it to both, and the driver then finishes its snapshots
			_, _ = io.Copy(io.Discard, os.Stdin)
			return
		}
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
		<-signals
	}()
	// A child ends with its driver, so it makes no claim that would keep the next driver from starting its own.
	watch(dirs, !child, stop)
}
