package main

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"strings"

	"github.com/hawser-csi/hawser/pkg/backends/all"
	"github.com/hawser-csi/hawser/pkg/driver"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

var (
	acceptedKeys   = regexp.MustCompile(`accepted keys: ([^)]*)`)
	acceptedValues = regexp.MustCompile(`^key "[^"]*": "\?" is not one of ([\w, .-]*)$`)
)

// parametersOf learns a class's parameters as a user would: from what the driver says of wrong ones.
func parametersOf(backend string, keys config.Store) (map[string]string, error) {
	keys = maps.Clone(keys)
	keys["backend"] = backend
	d, err := driver.New(driver.Options{
		Config: config.Config{Stores: map[string]config.Store{"store": keys}}, Backends: all.Backends(),
		Name: driver.DefaultName, Mode: driver.ModeAll, NodeName: "node", StateDir: "/none",
	})
	if err != nil {
		return nil, err
	}
	refusal := func(key string) string { return fmt.Sprint(d.ValidateClass(map[string]string{key: "?"})) }
	listed := acceptedKeys.FindStringSubmatch(refusal("unheardOf"))
	if listed == nil {
		return nil, errors.New("the driver does not list the accepted keys")
	}
	parameters := map[string]string{}
	for key := range strings.SplitSeq(listed[1], ", ") {
		parameters[key] = ""
		if values := acceptedValues.FindStringSubmatch(refusal(key)); values != nil {
			parameters[key] = values[1]
		}
	}
	return parameters, nil
}
