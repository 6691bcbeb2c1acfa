// Package standby is the nodes' side of standbys: copies of local volumes on other nodes, seconds behind.
//
// The controller tells one node to keep a set of standbys, and the volumes' node to allow it. From then on the
// standbys' node asks for each pass. It writes the pass to a journal, commits it, and only then changes the standbys.
// docs/internals/standby-format.md has the protocol and the stored formats.
package standby
