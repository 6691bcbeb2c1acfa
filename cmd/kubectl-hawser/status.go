package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/orphans"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/status"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

// format is the value of --output.
type format string

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }

func (f *format) Set(text string) error {
	*f = format(strings.ToLower(text))
	if *f != "table" && *f != "json" {
		return errors.New("it is not one of table, json")
	}
	return nil
}

func outputFlag(cmd *cobra.Command) *format {
	output := format("table")
	cmd.Flags().VarP(&output, "output", "o", "table or json")
	return &output
}

func (f *format) write(out io.Writer, result interface{ Print(io.Writer) error }) error {
	if *f == "table" {
		return result.Print(out)
	}
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(result)
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the stores, what is being copied, and each problem with its cure",
		Args:  cobra.NoArgs,
	}
	output := outputFlag(cmd)
	runOnCluster(cmd, false, func(c cluster, _ []string) error {
		report, err := status.Gather(cmd.Context(), c.api, c.exec.Ask)
		if err == nil {
			err = output.write(cmd.OutOrStdout(), report)
		}
		if err == nil && len(report.Problems) > 0 {
			err = fmt.Errorf("problems: %d", len(report.Problems))
		}
		return err
	})
	return cmd
}

func orphansCommand() *cobra.Command {
	var adopt string
	var toDelete []string
	var unknownOwner bool
	cmd := &cobra.Command{
		Use:   "orphans",
		Short: "List, adopt or delete the volumes and snapshots that Kubernetes no longer refers to",
		Args:  cobra.NoArgs,
	}
	cmd.Flags().StringVar(&adopt, "adopt", "", "print the object that would refer to the orphan with this `id`")
	cmd.Flags().StringArrayVar(&toDelete, "delete",
		nil, "delete the orphan with this `id`, and its data; may be repeated")
	cmd.Flags().BoolVar(&unknownOwner, "unknown-owner",
		false, "also delete from a network store, where another cluster may have adopted it")
	output := outputFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("adopt", "delete", "output")
	runOnCluster(cmd, false, func(c cluster, _ []string) error {
		finder := orphans.Finder{API: c.api, Ask: c.exec.Ask}
		switch {
		case cmd.Flags().Changed("adopt"):
			return printAdoption(cmd, finder, adopt)
		case len(toDelete) == 0:
			return listOrphans(cmd, finder, output)
		}
		for _, id := range toDelete {
			if err := finder.Delete(cmd.Context(), id, unknownOwner); err != nil {
				return err
			}
			outcome := "deleted"
			if strings.HasPrefix(id, cutover.ForeignPrefix) {
				outcome = "released for deletion; unless a provisioner made it, delete its data on its own storage"
			}
			fmt.Fprintln(cmd.OutOrStdout(), id, outcome)
		}
		return nil
	})
	return cmd
}

func printAdoption(cmd *cobra.Command, finder orphans.Finder, id string) error {
	orphan, err := finder.Named(cmd.Context(), id)
	if err != nil {
		return err
	}
	text, err := orphan.Adoption()
	fmt.Fprint(cmd.OutOrStdout(), text)
	return err
}

func listOrphans(cmd *cobra.Command, finder orphans.Finder, output *format) error {
	found, err := finder.Find(cmd.Context(), "")
	if err == nil {
		err = output.write(cmd.OutOrStdout(), found)
	}
	if err == nil && len(found.Unsearched) > 0 {
		err = errors.New("the list is incomplete:\n" + strings.Join(found.Unsearched, "\n"))
	}
	return err
}
