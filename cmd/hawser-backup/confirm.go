package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/hawser-backup/internal/repository"
)

func confirmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "confirm TARGET", Short: "Declare a target to be the right one for restoreFrom", Args: cobra.ExactArgs(1),
	}
	file := configFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		return eachTarget(*file, args, func(target *repository.Target) error {
			count, err := target.Confirm(cmd.Context())
			if err == nil {
				fmt.Printf("%s is confirmed, and holds %d backups. A new claim that has none there starts empty.\n",
					target.Where(), count)
			}
			return err
		})
	}
	return cmd
}
