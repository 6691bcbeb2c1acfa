package backups

import (
	"context"
	"fmt"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// reachLimit ends before the chart's test gives up on a server.
const reachLimit = 15 * time.Second

// Reach tries each target, and changes none. It takes no slot, so that it waits for no backup.
func (t *Targets) Reach(ctx context.Context, node string) []adminapi.Target {
	ctx, cancel := context.WithTimeout(ctx, reachLimit)
	defer cancel()
	seen := make([]adminapi.Target, len(t.byName))
	_ = flight.Each(t.Names(), func(i int, name string) error { // which logs a panic
		seen[i] = adminapi.Target{Name: name, Node: node}
		_, err := t.ask(ctx, backup.Request{Verb: backup.Reach, ID: backup.ID{Target: name}}, command.Command{})
		if err != nil && ctx.Err() != nil {
			err = fmt.Errorf("%s did not answer within %v", t.byName[name].Where(), reachLimit)
		}
		if err != nil {
			seen[i].Problem = operation.Redact(ctx, err.Error())
		}
		return nil
	})
	return seen
}
