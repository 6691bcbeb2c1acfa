package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/hawser-backup/internal/repository"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

// eachTarget visits the config's targets of these names, or all if there are no names.
func eachTarget(file string, names []string, visit func(*repository.Target) error) error {
	loaded, err := config.Load(file)
	if err != nil {
		return err
	}
	targets, err := loaded.BackupTargets()
	if err != nil {
		return err
	}
	configured := slices.Sorted(maps.Keys(targets))
	if len(configured) == 0 {
		return fmt.Errorf(`%s has no "backups"`, file)
	} else if len(names) == 0 {
		names = configured
	}
	dir, err := os.MkdirTemp("", "hawser-backup")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	var errs []error
	for _, name := range names {
		if !slices.Contains(configured, name) {
			errs = append(errs, fmt.Errorf("%s has no backup target %q (it has: %s)",
				file, name, strings.Join(configured, ", ")))
			continue
		}
		target, err := repository.NewTarget(targets[name], dir)
		if err == nil {
			err = visit(target)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("backup target %q: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

func configFlag(cmd *cobra.Command) *string {
	file := cmd.Flags().String("config", "", "the driver's config `FILE`")
	_ = cmd.MarkFlagRequired("config")
	return file
}

func listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list [ID]...", Short: "Show what the targets hold, or these backups, and any damage"}
	file, only := configFlag(cmd), cmd.Flags().String("target", "", "show this target alone")
	output := cmd.Flags().StringP("output", "o", "", "json, in place of a table")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if *output != "" && *output != "json" {
			return fmt.Errorf("--output %q is not json", *output)
		}
		ids, err := parseIDs(args)
		if err != nil {
			return err
		}
		names := slices.Sorted(maps.Keys(ids))
		if *only != "" && len(ids) > 0 {
			return errors.New("an id names its target, so give ids or --target and not both")
		} else if *only != "" {
			names = []string{*only}
		}
		all := []backup.Backup{}
		err = eachTarget(*file, names, func(target *repository.Target) (err error) {
			var found []backup.Backup
			if len(ids) > 0 {
				found, err = target.Check(cmd.Context(), ids[target.Name])
			} else {
				found, err = target.List(cmd.Context())
			}
			all = append(all, found...)
			return err
		})
		backup.NameClaims(all, nil)
		slices.SortFunc(all, func(a, b backup.Backup) int {
			return cmp.Or(cmp.Compare(claimOf(a), claimOf(b)), a.Created.Compare(b.Created))
		})
		if *output == "json" {
			return errors.Join(err, json.NewEncoder(os.Stdout).Encode(all))
		}
		return errors.Join(err, printTable(all))
	}
	return cmd
}

func printTable(all []backup.Backup) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CLAIM\tTAKEN\tSIZE\tREPOSITORY\tID\tVERIFIED\tSTATE")
	for _, b := range all {
		taken, state := b.Created.UTC().Format(time.RFC3339), "ok"
		if b.Created.IsZero() {
			taken = "-"
		}
		if b.Damage != "" {
			state = "damaged: " + b.Damage
		}
		fmt.Fprintf(table, "%s\t%s\t%dMi\t%s\t%s\t%s\t%s\n",
			cmp.Or(claimOf(b), "-"), taken, b.SizeBytes>>20, b.Repository, b.ID, b.When(), state)
	}
	return table.Flush()
}

func parseID(text string) (backup.ID, error) {
	id, ok := backup.ParseID(strings.TrimSpace(text))
	if !ok {
		return id, fmt.Errorf("%.200q is not a backup's id; `hawser-backup list` shows them", text)
	}
	return id, nil
}

// parseIDs groups ids by their targets.
func parseIDs(args []string) (map[string][]backup.ID, error) {
	ids := map[string][]backup.ID{}
	for _, text := range args {
		id, err := parseID(text)
		if err != nil {
			return nil, err
		}
		ids[id.Target] = append(ids[id.Target], id)
	}
	return ids, nil
}

func claimOf(b backup.Backup) string {
	if b.Claim == "" {
		return b.Volume
	}
	return b.Namespace + "/" + b.Claim
}

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "verify ID", Short: "Read a backup back, and check all of it", Args: cobra.ExactArgs(1)}
	file := configFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		id, err := parseID(args[0])
		if err != nil {
			return err
		}
		return eachTarget(*file, []string{id.Target}, func(target *repository.Target) error {
			var read int64
			var unrecorded error
			err := transfer.Write(io.Discard, func(to *transfer.Writer) error {
				to.OnData = func(bytes int64) { read += bytes }
				err := target.Verify(cmd.Context(), id, to)
				if errors.Is(err, repository.ErrUnrecorded) { // keys that can only read may verify too
					unrecorded, err = err, nil
				}
				return err
			})
			if err == nil {
				fmt.Printf("%s is whole: read %d bytes\n", id, read)
			}
			if unrecorded != nil {
				fmt.Println(unrecorded)
			}
			return err
		})
	}
	return cmd
}
