// Package config reads the file that names a server's stores. Each adapter judges its own store's keys.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const maxBytes = 1 << 20

// Config is the content of a config file.
type Config struct {
	Cluster string           `json:"cluster,omitempty"`
	Stores  map[string]Store `json:"stores"`
}

// Store holds a store's keys as they were typed. A list is joined with commas, and a nested key is "outer.inner".
type Store map[string]string

var label = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$`)

const labelRule = "must be 1 to 32 lower-case letters, digits and inner dashes"

// IsStoreName reports whether name is a DNS label of at most 32 bytes.
func IsStoreName(name string) bool { return label.MatchString(name) }

// Default is the config of a server that was given none.
func Default(stateDir string) Config {
	return Config{Stores: map[string]Store{"local": {"backend": "local", "path": filepath.Join(stateDir, "local")}}}
}

// Load reads the config file at path.
func Load(path string) (Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return Config{}, fmt.Errorf("config: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	if err != nil {
		return Config{}, fmt.Errorf("config: %w", err)
	}
	config, err := Parse(data)
	if err != nil {
		return Config{}, fmt.Errorf("config %s: %w", path, err)
	}
	return config, nil
}

// Parse reads a config in YAML or JSON.
func Parse(data []byte) (Config, error) {
	if len(data) > maxBytes {
		return Config{}, errors.New("it is larger than the limit of 1 MiB")
	}
	document, err := onlyDocument(data)
	if err != nil {
		return Config{}, err
	}
	top, err := entries(document, "the file")
	if err != nil {
		return Config{}, err
	}
	var config Config
	for _, key := range slices.Sorted(maps.Keys(top)) {
		switch value := top[key]; {
		case strings.EqualFold(key, "cluster") && config.Cluster == "":
			config.Cluster, err = parseCluster(&value)
		case strings.EqualFold(key, "stores") && config.Stores == nil:
			config.Stores, err = parseStores(&value)
		default:
			err = fmt.Errorf("line %d: unknown or repeated key %q (accepted keys: cluster, stores)", value.Line, key)
		}
		if err != nil {
			return Config{}, err
		}
	}
	if config.Stores == nil {
		return Config{}, errors.New(`it has no "stores"; add one, such as "stores: {disk: {backend: local, path: /var/lib/hawser/disk}}"`)
	}
	return config, nil
}

func onlyDocument(data []byte) (*yaml.Node, error) {
	found := &yaml.Node{Kind: yaml.MappingNode}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			return nil, fmt.Errorf("%w (indent with spaces, and quote a value that starts with [ or holds \": \")", err)
		case isNull(document.Content[0]):
		case len(found.Content) > 0:
			return nil, fmt.Errorf("line %d: a second YAML document begins; put every store under one \"stores\"", document.Line)
		default:
			found = document.Content[0]
		}
	}
}

func parseCluster(node *yaml.Node) (string, error) {
	name, ok := scalar(node)
	if !ok || name != "" && !label.MatchString(name) {
		return "", fmt.Errorf("line %d: cluster %q %s", node.Line, name, labelRule)
	}
	return name, nil
}

func parseStores(node *yaml.Node) (map[string]Store, error) {
	named, err := entries(node, `"stores"`)
	if err != nil {
		return nil, err
	}
	stores := make(map[string]Store, len(named))
	for _, name := range slices.Sorted(maps.Keys(named)) {
		keys := named[name]
		if !IsStoreName(name) {
			return nil, fmt.Errorf("line %d: the store name %q %s", keys.Line, name, labelRule)
		}
		stores[name] = Store{}
		if err := stores[name].add("", &keys); err != nil {
			return nil, fmt.Errorf("store %q: %w", name, err)
		}
	}
	return stores, nil
}

// maxKeys stops a small file whose aliases expand to a vast one.
const maxKeys = 64

func (s Store) add(prefix string, node *yaml.Node) error {
	keys, err := entries(node, "a store")
	if err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		value := keys[key]
		if _, repeated := s[prefix+key]; repeated {
			return fmt.Errorf("line %d: key %q is given twice", value.Line, prefix+key)
		} else if len(s) == maxKeys {
			return fmt.Errorf("line %d: more than %d keys", value.Line, maxKeys)
		}
		if resolve(&value).Kind == yaml.MappingNode && prefix == "" {
			err = s.add(key+".", &value)
		} else {
			s[prefix+key], err = text(prefix+key, &value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// text keeps a value as it was typed, so that 0775 and "no" do not change on the way.
func text(key string, node *yaml.Node) (string, error) {
	items := []*yaml.Node{node}
	if list := resolve(node); list.Kind == yaml.SequenceNode {
		items = list.Content
	}
	values := make([]string, len(items))
	for i, item := range items {
		var ok bool
		if values[i], ok = scalar(item); !ok {
			return "", fmt.Errorf("line %d: key %q takes a value or a list of values; quote one that holds brackets or \": \"", item.Line, key)
		}
	}
	return strings.Join(values, ","), nil
}

func scalar(node *yaml.Node) (string, bool) {
	if node = resolve(node); isNull(node) {
		return "", true
	}
	return strings.TrimSpace(node.Value), node.Kind == yaml.ScalarNode
}

func entries(node *yaml.Node, what string) (map[string]yaml.Node, error) {
	if node = resolve(node); node.Kind != yaml.MappingNode && !isNull(node) {
		return nil, fmt.Errorf("line %d: %s must hold \"key: value\" pairs", node.Line, what)
	}
	var found map[string]yaml.Node
	err := node.Decode(&found)
	return found, err
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }
