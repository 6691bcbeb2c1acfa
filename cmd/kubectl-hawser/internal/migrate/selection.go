package migrate

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate/convert"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate/manifest"
)

// selection holds the names of the objects to work on. An empty one means all.
type selection map[string]bool

// choose reads names as kubectl writes them. A bare name is a volume's.
func choose(arguments []string) (selection, error) {
	chosen := selection{}
	for _, argument := range arguments {
		kind, name, qualified := strings.Cut(argument, "/")
		if !qualified {
			kind, name = "pv", argument
		}
		switch kind, _, _ = strings.Cut(strings.ToLower(kind), "."); kind {
		case "pv", "persistentvolume", "persistentvolumes":
			chosen[convert.VolumeName(name)] = true
		case "sc", "storageclass", "storageclasses":
			chosen[convert.ClassName(name)] = true
		default:
			return nil, fmt.Errorf("%q is neither pv/NAME nor storageclass/NAME; to read a file, use -f", argument)
		}
	}
	return chosen, nil
}

func (s selection) has(name string) bool { return len(s) == 0 || s[name] }

// check fails if a chosen object is not among those found.
func (s selection) check(found selection) error {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if !found[name] {
			return fmt.Errorf("%s was not found", name)
		}
	}
	return nil
}

// within narrows the selection to the volumes and classes among objects.
func (s selection) within(objects *manifest.Objects) (selection, error) {
	found := names(objects)
	if len(s) > 0 {
		return s, s.check(found)
	}
	if len(found) == 0 {
		return nil, errors.New("the files name no PersistentVolume or StorageClass to swap")
	}
	return found, nil
}

func names(objects *manifest.Objects) selection {
	all := selection{}
	for _, volume := range objects.Volumes {
		all[convert.VolumeName(volume.Name)] = true
	}
	for _, class := range objects.Classes {
		all[convert.ClassName(class.Name)] = true
	}
	return all
}
