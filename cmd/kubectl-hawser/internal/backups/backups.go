// Package backups lists, verifies and imports what backup targets hold. Hawser's pods read the targets,
// so the user needs neither the targets' keys nor a network path to them.
package backups

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Where the chart puts the config and the targets' Secrets in a driver's container.
const (
	configFlag = "--config=/etc/hawser/config/config.yaml"
	secretsDir = "/etc/hawser/backups/"
)

// Client works on one cluster.
type Client struct {
	API       kube.Client
	Exec      release.Executor
	Installed release.Release
	// Namespace is where the VolumeSnapshots are that the user names.
	Namespace string
	Out       io.Writer
}

// List is in the order of namespace, claim and time.
type List []backup.Backup

// server finds a running server of a driver that has a target. An empty driver or target means any.
// It goes by the mounts: the local driver has its targets on the nodes, and the network driver in the controller.
func (c Client) server(driver, target string) (driverpod.Server, error) {
	var targets []string
	for _, s := range append(c.Installed.Servers(driverpod.Node), c.Installed.Servers(driverpod.Controller)...) {
		for _, mount := range s.Container.VolumeMounts {
			name, isTarget := strings.CutPrefix(mount.MountPath, secretsDir)
			if !isTarget || driver != "" && driver != s.Driver {
				continue
			} else if (target == "" || target == name) && s.Running() {
				return s, nil
			}
			targets = append(targets, name)
		}
	}
	slices.Sort(targets)
	switch {
	case len(targets) == 0:
		return driverpod.Server{}, fmt.Errorf("%s has no backup target; set backups in the chart",
			cmp.Or(driver, "Hawser"))
	case target != "" && !slices.Contains(targets, target):
		return driverpod.Server{}, fmt.Errorf("there is no target %.64q; the chart's backups has %s",
			target, strings.Join(slices.Compact(targets), ", "))
	}
	return driverpod.Server{}, errors.New("none of Hawser's pods that have backup targets is running")
}

// List reads the targets through a server of driver, or of either driver if that is empty.
// If a part of the targets cannot be read, List returns the rest with the error.
func (c Client) List(ctx context.Context, driver string, filter Filter) (List, error) {
	s, err := c.server(driver, filter.Target)
	if err != nil {
		return nil, err
	}
	all, failure := c.read(ctx, s, "--target="+filter.Target)
	if all == nil {
		return nil, failure
	}
	if err := cmp.Or(c.nameClaims(ctx, all), c.nameUnrecorded(ctx, all)); err != nil {
		return nil, err
	}
	all.markMixed()
	chosen, skipped, err := filter.choose(all)
	c.printSkipped(skipped)
	return chosen, errors.Join(err, failure)
}

func (c Client) printSkipped(skipped []backup.Skipped) {
	for _, b := range skipped {
		fmt.Fprintf(c.Out, "Skipping %s of %s, made at %s, since %s\n",
			b.ID, claimOf(b.Backup), b.Created.UTC().Format(time.RFC3339), b.Why)
	}
}

func claimOf(b backup.Backup) string { return b.Origin() + "/" + cmp.Or(b.Claim, b.Volume) }

// read runs `hawser-backup list`. If a part of the targets cannot be read, it returns the rest with the error.
func (c Client) read(ctx context.Context, s driverpod.Server, args ...string) (all List, err error) {
	var text bytes.Buffer
	command := append([]string{"hawser-backup", "list", configFlag, "-o", "json"}, args...)
	failure := c.Exec(ctx, s, nil, &text, command...)
	if err := json.Unmarshal(text.Bytes(), &all); err != nil {
		return nil, fmt.Errorf("%s gave no list: %w", s, cmp.Or(failure, err))
	} else if failure != nil {
		return all, fmt.Errorf("not all backups could be listed: %w", failure)
	}
	return all, nil
}

// Print writes a table.
func (l List) Print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAMESPACE\tCLAIM\tCREATED\tSIZE\tFORM\tSET\tSNAPSHOT\tID\tVERIFIED\tSTATE")
	for _, b := range l {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", cmp.Or(b.Origin(), "-"), cmp.Or(b.Claim, "-"),
			b.Created.UTC().Format(time.RFC3339), sizeOf(b), formOf(b), setOf(b),
			cmp.Or(b.SnapshotName, "-"), b.ID, b.When(), stateOf(b))
	}
	return table.Flush()
}

func sizeOf(b backup.Backup) string {
	return resource.NewQuantity(b.SizeBytes, resource.BinarySI).String()
}

func formOf(b backup.Backup) string {
	form := cmp.Or(b.Filesystem, "device")
	if b.Files {
		form = "files"
	} else if b.Block {
		form = "block"
	}
	if b.Encrypted {
		form += ",encrypted"
	}
	return form
}
