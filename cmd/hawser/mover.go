package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/mirror"
	"github.com/hawser-csi/hawser/internal/data/mover"
)

// moverCommand runs in the two pods that `kubectl hawser move` starts for each pass.
func moverCommand() *cobra.Command {
	var receiver mirror.Receiver
	var keyFile, listen, gate string
	cmd := &cobra.Command{
		Use: "mover PATH", Hidden: true, Args: cobra.ExactArgs(1),
		Short: "Serve a volume for one pass of a move, or with --from fill one",
		RunE: func(cmd *cobra.Command, args []string) error {
			config, err := moverTLS(keyFile)
			if err != nil {
				return err
			}
			if receiver.From != "" {
				receiver.Path, receiver.TLS = args[0], config
				if gate != "" {
					receiver.Memory = &mirror.Memory{}
					if err := catchUp(cmd.Context(), receiver.Options, gate, cmd.OutOrStdout()); err != nil {
						return err
					}
				}
				return receive(cmd.Context(), &receiver, cmd.OutOrStdout())
			}
			listener, err := net.Listen("tcp", listen)
			if err != nil {
				return err
			}
			return mirror.Send(cmd.Context(), args[0], listener, config)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&keyFile, "key", "", "file with the move's certificate and key")
	flags.StringVar(&listen, "listen", fmt.Sprint(":", mover.Port), "HOST:PORT on which to serve")
	flags.StringVar(&receiver.From, "from", "", "HOST:PORT of the pod that serves")
	flags.StringVar(&receiver.Receipts, "receipts", ".hawser-move", "name of the file that notes what is copied")
	flags.StringVar(&gate, "after", "", "first catch up, and then wait until this file is not empty")
	flags.BoolVar(&receiver.Final, "final", false, "fail if the source changes, and leave no receipts")
	flags.BoolVar(&receiver.Checksum, "checksum", false, "compare the data of every file")
	flags.BoolVar(&receiver.AllowOwnerLoss, "allow-owner-loss", false, "set no owners")
	return cmd
}

func moverTLS(keyFile string) (*tls.Config, error) {
	key, err := bounded.ReadFile(keyFile, 1)
	if err != nil {
		return nil, fmt.Errorf("--key: %w", err)
	}
	return mover.TLS(key)
}

// catchUp makes a pass while the source is in use, and returns once the file gate has any content.
func catchUp(ctx context.Context, options mirror.Options, gate string, out io.Writer) error {
	options.Final, options.Checksum, options.More = false, false, true
	if err := receive(ctx, &mirror.Receiver{Options: options}, out); err != nil {
		return err
	}
	_ = json.NewEncoder(out).Encode(mover.Progress{Waiting: true})
	for ticks := time.Tick(50 * time.Millisecond); ; {
		if info, err := os.Stat(gate); err == nil && info.Size() > 0 {
			return nil
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// receive prints the pass's progress every second, and at its end.
func receive(ctx context.Context, receiver *mirror.Receiver, out io.Writer) error {
	result := make(chan error)
	go func() { result <- receiver.Run(ctx) }()
	for lines, ticks := json.NewEncoder(out), time.Tick(time.Second); ; {
		select {
		case <-ticks:
			_ = lines.Encode(receiver.Progress()) // no copy should end for want of a log
		case err := <-result:
			_ = lines.Encode(receiver.Progress())
			return err
		}
	}
}
