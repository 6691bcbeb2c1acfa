package mover

import "strings"

// ReaderName labels the objects through which `kubectl hawser backup get` reads a backup, and begins their names.
const ReaderName = "hawser-get"

// IsTemporary reports whether a claim is one that the plugin makes for the time of a command, given the claim's name
// and its label app.kubernetes.io/name. It asks for the name too, since anyone can add a label to any claim.
func IsTemporary(claim, label string) bool {
	return label == Name && ClaimOf(claim, nil) != claim || label == ReaderName && strings.HasPrefix(claim, ReaderName+"-")
}
