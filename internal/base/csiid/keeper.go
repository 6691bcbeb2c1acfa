package csiid

import "strings"

// keeperDigits is as much of a hash as fits in the id of a standby with the longest store and handle.
const keeperDigits = 7

// OnKeeper narrows the id of a standby to the one that a node keeps. The id stays as it is if the node is empty, or if
// no store has made the handle, which may then have any text.
func OnKeeper(id, node string) string {
	_, handle, _ := Standby.Parse(id)
	if _, made := HomeOf(handle); !made || node == "" {
		return id
	}
	return AnyKeeper(id) + "@" + NodeSuffix(node)[1:1+keeperDigits]
}

// AnyKeeper undoes OnKeeper, and returns any other id as it is.
func AnyKeeper(id string) string {
	wide, keeper, _ := strings.Cut(id, "@")
	if KindOf(id) != Standby || len(keeper) != keeperDigits {
		return id
	} else if _, made := HomeOf(wide[strings.LastIndex(wide, ":")+1:]); !made {
		return id
	}
	return wide
}
