package csiid

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"
)

// maxNodeName keeps the handle of a group's snapshot within the contract's limit.
const maxNodeName = 46

var (
	nodeInHandle = regexp.MustCompile(`^[a-z]+-[a-z2-7]{24}(-[0-9a-f]{8}-([a-z0-9.-]*))(_[0-9]+)?$`)
	notInHandle  = regexp.MustCompile(`[^a-z0-9.-]`)
)

// NodeSuffix ends the handles that a node-local store makes, so that a controller knows where to send their calls.
// It is a hash of the node's name, and the start of that name for people.
func NodeSuffix(node string) string {
	sum := sha256.Sum256([]byte(node))
	name := notInHandle.ReplaceAllString(strings.ToLower(node), "-")
	return "-" + hex.EncodeToString(sum[:4]) + "-" + name[:min(len(name), maxNodeName)]
}

// Home is the node that made a handle.
type Home struct {
	// Suffix is the node's NodeSuffix.
	Suffix string
	// Name is as much of the node's name as the handle holds. It ends with an ellipsis if there may be more.
	Name string
}

// HomeOf returns the node that a handle names. The handle of an existing volume names none.
func HomeOf(handle string) (home Home, named bool) {
	match := nodeInHandle.FindStringSubmatch(handle)
	if match == nil {
		return home, false
	}
	home = Home{Suffix: match[1], Name: match[2]}
	if len(home.Name) == maxNodeName {
		home.Name += "…"
	}
	return home, true
}
