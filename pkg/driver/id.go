package driver

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/hawser-csi/hawser/internal/config"
	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	maxIDBytes     = 128
	maxNodeIDBytes = 256
	// topologyKey names the node that holds a local volume.
	topologyKey = "local.csi.hawser.io/node"
)

// idKind starts an id: a letter for what it names, and the version of its format.
type idKind string

const (
	volumeID   idKind = "v1"
	snapshotID idKind = "s1"
	groupID    idKind = "g1"
)

func (k idKind) encode(store, handle string) string { return string(k) + ":" + store + ":" + handle }

func (k idKind) parse(id string) (store, handle string, ok bool) {
	rest, ok := strings.CutPrefix(id, string(k)+":")
	store, handle, _ = strings.Cut(rest, ":")
	if !ok || len(id) > maxIDBytes || !config.IsStoreName(store) || handle == "" || strings.ContainsFunc(handle, unicode.IsControl) {
		return "", "", false
	}
	return store, handle, true
}

// find returns the store and handle that an id names. An id that is not ours is NotFound.
// One of ours whose store is not configured is not, since a delete would answer OK and leak it.
func (d *Driver) find(ctx context.Context, kind idKind, id string) (*store, string, error) {
	name, handle, ok := kind.parse(id)
	if !ok {
		return nil, "", fault.NotFound.Errorf("Hawser has no such id: its own have the form %s and at most %d bytes", kind.encode("STORE", "NAME"), maxIDBytes)
	}
	s := d.storeNamed(name)
	if s == nil {
		return nil, "", fault.Precondition.Errorf("its store %q is not configured (configured stores: %s); put the store back in the config", name, d.storeNames())
	}
	callOf(ctx).concerns(s)
	return s, handle, nil
}

// refer is find, with the secrets to reach the store.
func (d *Driver) refer(ctx context.Context, kind idKind, id string, requestSecrets map[string]string) (*store, backends.Ref, error) {
	s, handle, err := d.find(ctx, kind, id)
	if err != nil {
		return nil, backends.Ref{}, err
	}
	secrets, err := s.secrets(ctx, requestSecrets)
	return s, backends.Ref{Handle: handle, Secrets: secrets}, err
}

// handleIn returns the handle of an id that must be in the store s.
func (s *store) handleIn(kind idKind, id string) (string, error) {
	name, handle, ok := kind.parse(id)
	switch {
	case !ok:
		return "", fault.NotFound.Errorf("Hawser has no source %q: it must have the form %s", id, kind.encode("STORE", "NAME"))
	case name != s.name:
		return "", fault.Invalid.Errorf("the source %q is in another store, and data does not move between stores", id)
	}
	return handle, nil
}

var (
	nodeName = regexp.MustCompile(`^[A-Za-z0-9][\w.-]*$`)
	nodeTag  = regexp.MustCompile(`^([a-z0-9]+)=([^,[:space:][:cntrl:]]+)$`)
)

// encodeNodeID gives v1:NAME, then ",KEY=VALUE" for each tag.
func encodeNodeID(node backends.Node) (string, error) {
	if !nodeName.MatchString(node.Name) {
		return "", fmt.Errorf("the node name %q must be letters, digits, dots and dashes", node.Name)
	}
	id := "v1:" + node.Name
	for _, key := range slices.Sorted(maps.Keys(node.Tags)) {
		tag := key + "=" + node.Tags[key]
		if match := nodeTag.FindStringSubmatch(tag); match == nil || match[1] != key {
			return "", fmt.Errorf("the node's identity %q may hold no comma or space", tag)
		}
		id += "," + tag
	}
	if len(id) > maxNodeIDBytes {
		return "", fmt.Errorf("the node id %q is longer than %d bytes; shorten the node's name or its initiator name", id, maxNodeIDBytes)
	}
	return id, nil
}

func parseNodeID(id string) (backends.Node, error) {
	rest, ok := strings.CutPrefix(id, "v1:")
	parts := strings.Split(rest, ",")
	node := backends.Node{Name: parts[0], Tags: map[string]string{}}
	for _, tag := range parts[1:] {
		if match := nodeTag.FindStringSubmatch(tag); match != nil {
			node.Tags[match[1]] = match[2]
		}
	}
	if !ok || len(id) > maxNodeIDBytes || !nodeName.MatchString(node.Name) || len(node.Tags) != len(parts)-1 {
		return backends.Node{}, fault.NotFound.Errorf("%q is not the id of a node that runs Hawser", id)
	}
	return node, nil
}

// topologyValue fits a node's name into the 63 bytes of a label's value.
func topologyValue(node string) string {
	if len(node) <= 63 {
		return node
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%s-%x", node[:54], sum[:4])
}
