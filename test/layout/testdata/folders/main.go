// Command folders serves an adapter of its own through Hawser's driver.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

func main() {
	options := driver.Options{Backends: []backends.Backend{folders}, Name: "folders.example.com", Version: "1"}
	var endpoints driver.Endpoints
	flag.StringVar(&endpoints.CSI, "endpoint", "", "socket to serve CSI on")
	flag.StringVar(&options.NodeName, "node-id", "", "this node's name")
	flag.StringVar(&options.StateDir, "state-dir", "", "directory for this node's records")
	flag.StringVar((*string)(&options.Mode), "mode", string(driver.ModeAll), "all, controller or node")
	flag.Int("v", 0, "ignored")
	configFile := flag.String("config", "", "file that names the stores")
	err := flag.CommandLine.Parse(os.Args[2:]) // after "serve"
	if err == nil {
		options.Config, err = config.Load(*configFile)
	}
	if err == nil {
		err = serve(options, endpoints)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(options driver.Options, endpoints driver.Endpoints) error {
	d, err := driver.New(options)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return d.Serve(ctx, endpoints)
}
