// Package csiid encodes and parses the ids of volumes, snapshots and group snapshots.
package csiid

import (
	"regexp"
	"strings"
	"unicode"
)

// MaxBytes is the CSI spec's limit on the length of an id.
const MaxBytes = 128

// Kind starts an id: a letter for what the id names, and the version of its format.
type Kind string

// The kinds of id. The id of a Backup or a BackupGroup has a target's name in place of a store's.
const (
	Volume      Kind = "v1"
	Snapshot    Kind = "s1"
	Group       Kind = "g1"
	Backup      Kind = "b1"
	BackupGroup Kind = "bg1"
	// Standby is a snapshot id with a volume's store and handle. It stands for that volume's newest whole standby,
	// unless OnKeeper has narrowed it.
	Standby Kind = "r1"
)

// IsStoreName reports whether a name is a DNS label of at most 32 bytes.
var IsStoreName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$`).MatchString

// KindOf returns the part of an id before its first colon. Parse says whether the id is well formed.
func KindOf(id string) Kind {
	kind, _, _ := strings.Cut(id, ":")
	return Kind(kind)
}

// Encode makes an id.
func (k Kind) Encode(store, handle string) string { return string(k) + ":" + store + ":" + handle }

// Parse takes an id apart, if it is of this kind.
func (k Kind) Parse(id string) (store, handle string, ok bool) {
	rest, ok := strings.CutPrefix(AnyKeeper(id), string(k)+":")
	store, handle, _ = strings.Cut(rest, ":")
	if !ok || len(id) > MaxBytes || !IsStoreName(store) || handle == "" ||
		strings.ContainsFunc(handle, unicode.IsControl) {
		return "", "", false
	}
	return store, handle, true
}
