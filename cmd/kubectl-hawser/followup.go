package main

import (
	"context"
	"os"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/backups"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
)

// listBackups reads every target, and gives nothing if the chart has none.
func (c cluster) listBackups(ctx context.Context) (_ []backup.Backup, err error) {
	client := backups.Client{API: c.api, Exec: c.exec, Out: os.Stderr}
	if client.Installed, err = release.Find(ctx, c.api); err != nil || !client.HasTargets() {
		return nil, err
	}
	return client.List(ctx, "", backups.Filter{})
}

// followUp is for the commands that take claims back to older data.
func (c cluster) followUp() recovery.FollowUp {
	backUp := func(ctx context.Context, namespace, claim, target string) (err error) {
		client := backups.Client{API: c.api, Exec: c.exec, Namespace: namespace, Out: os.Stderr}
		if client.Installed, err = release.Find(ctx, c.api); err != nil {
			return err
		}
		return client.Now(ctx, backups.NowRequest{What: claim, Target: target, Progress: os.Stderr})
	}
	return recovery.FollowUp{List: c.listBackups, BackUp: backUp}
}
