package catalog

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

const (
	maxIDBytes     = 128
	maxNodeIDBytes = 256
)

// IDKind starts an id: a letter for what it names, and the version of its format.
type IDKind string

// The kinds of id.
const (
	VolumeID   IDKind = "v1"
	SnapshotID IDKind = "s1"
	GroupID    IDKind = "g1"
)

var idNouns = map[IDKind]string{VolumeID: "volume id", SnapshotID: "snapshot id", GroupID: "group snapshot id"}

// KindOf tells a snapshot's id from a volume's. Parse says whether it is one at all.
func KindOf(id string) IDKind {
	if strings.HasPrefix(id, string(SnapshotID)+":") {
		return SnapshotID
	}
	return VolumeID
}

// Encode makes an id.
func (k IDKind) Encode(store, handle string) string { return string(k) + ":" + store + ":" + handle }

// Parse takes an id apart, if it is of this kind.
func (k IDKind) Parse(id string) (store, handle string, ok bool) {
	rest, ok := strings.CutPrefix(id, string(k)+":")
	store, handle, _ = strings.Cut(rest, ":")
	if !ok || len(id) > maxIDBytes || !config.IsStoreName(store) || handle == "" ||
		strings.ContainsFunc(handle, unicode.IsControl) {
		return "", "", false
	}
	return store, handle, true
}

var (
	nodeName = regexp.MustCompile(`^[A-Za-z0-9][\w.-]*$`)
	nodeTag  = regexp.MustCompile(`^([a-z0-9]+)=([^,[:space:][:cntrl:]]+)$`)
)

// EncodeNodeID gives v1:NAME, then ",KEY=VALUE" for each tag.
func EncodeNodeID(node backends.Node) (string, error) {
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
		return "", fmt.Errorf("the node id %q is longer than %d bytes; shorten the node's name or its initiator name",
			id, maxNodeIDBytes)
	}
	return id, nil
}

// ParseNodeID undoes EncodeNodeID.
func ParseNodeID(id string) (backends.Node, error) {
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
