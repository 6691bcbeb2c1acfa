// Package fault holds the sentinel errors that the driver turns into gRPC codes.
package fault

import (
	"errors"
	"fmt"
)

// Kind classifies an error. Test for one with errors.Is.
type Kind string

const (
	// Invalid means that the request can never succeed as it is written.
	Invalid Kind = "invalid"
	// Unsupported means that the store cannot do what was asked.
	Unsupported Kind = "unsupported"
	// NotFound means that the store was reached and has no such volume or snapshot.
	// A delete answers OK to it, so a missing pool or export must be a Precondition.
	NotFound Kind = "not found"
	// Elsewhere means that a node-local volume or snapshot lives on another node.
	Elsewhere Kind = "on another node"
	// Exists means that the name is taken by something that differs from the request.
	Exists Kind = "already exists"
	// InUse means that a node or a process still holds the volume.
	InUse Kind = "in use"
	// Precondition means that an operator must first mend the host, the store or the volume.
	Precondition Kind = "precondition failed"
	// NoSpace means that the store is full or at one of its limits.
	NoSpace Kind = "no space"
	// OutOfRange means that the store cannot give this size or offset.
	OutOfRange Kind = "out of range"
	// Denied means that credentials are missing or were refused.
	Denied Kind = "denied"
	// Unavailable means that the store did not answer, so the outcome is unknown.
	Unavailable Kind = "unavailable"
	// Busy means that other work is in the way and a retry will do.
	Busy Kind = "busy"
)

func (k Kind) Error() string { return string(k) }

// Errorf is fmt.Errorf for an error of this kind. The kind adds nothing to the text.
// When kinds are nested, the outermost decides the gRPC code.
func (k Kind) Errorf(format string, args ...any) error {
	return classified{kind: k, cause: fmt.Errorf(format, args...)}
}

// Of returns the outermost kind of err, or none.
func Of(err error) Kind {
	kind, _ := errors.AsType[Kind](err)
	return kind
}

// Passing reports whether the same request could succeed at another try, or from another controller.
func Passing(err error) bool {
	kind := Of(err)
	return kind == Unavailable || kind == Busy
}

// Ignore returns err, unless it is of this kind.
func (k Kind) Ignore(err error) error {
	if Of(err) == k {
		return nil
	}
	return err
}

type classified struct {
	kind  Kind
	cause error
}

func (c classified) Error() string   { return c.cause.Error() }
func (c classified) Unwrap() []error { return []error{c.kind, c.cause} }
