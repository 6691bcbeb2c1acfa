package operator

import (
	"maps"
	"slices"
)

// HomelessAdvice is about a store that Homeless returns.
const HomelessAdvice = "its key nodes matches no node that runs Hawser; compare it with kubectl get nodes"

// Homeless returns the stores that every node leaves to the others.
func Homeless(all []Status) []string {
	excluded := map[string]bool{}
	for _, status := range all {
		for _, store := range status.Stores {
			if only, seen := excluded[store.Name]; store.Asked || store.Excluded {
				excluded[store.Name] = store.Excluded && (only || !seen)
			}
		}
	}
	maps.DeleteFunc(excluded, func(_ string, only bool) bool { return !only })
	return slices.Sorted(maps.Keys(excluded))
}
