package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"math"
	"os"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/hawser-backup/internal/repository"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

func readBackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "read-back ID", Short: "Read back what is due of all the backups of this backup's volume",
		Args: cobra.ExactArgs(1),
	}
	var turn repository.Turn
	file, flags := configFlag(cmd), cmd.Flags()
	flags.DurationVar(&turn.OlderThan, "older-than", 0, "skip data that has been read within this time")
	flags.Int64Var(&turn.Bytes, "bytes", 0, "stop after about this many bytes; 0 is no limit")
	flags.DurationVar(&turn.For, "for", 0, "stop after about this long; 0 is no limit")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		id, err := parseID(args[0])
		if err != nil {
			return err
		} else if turn.OlderThan < 0 || turn.Bytes < 0 || turn.For < 0 {
			return errors.New("--older-than, --bytes and --for cannot be negative")
		}
		turn.Bytes, turn.For = cmp.Or(turn.Bytes, math.MaxInt64), cmp.Or(turn.For, math.MaxInt64)
		var done backup.Reading
		err = eachTarget(*file, []string{id.Target}, func(target *repository.Target) (err error) {
			done, err = target.ReadBack(cmd.Context(), id.Repository, turn)
			return err
		})
		return errors.Join(err, json.NewEncoder(os.Stdout).Encode(done))
	}
	return cmd
}
