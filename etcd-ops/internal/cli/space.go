package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/space"
)

func (a *app) defrag() *cobra.Command {
	return a.online("defrag", "Shrink the members' files, one at a time and the leader last", 0, func(ctx context.Context, c *cluster.Cluster, _ []string) error {
		shrinks, err := space.Defragment(ctx, c, func(*cluster.State, *cluster.Member) bool { return true })
		if err != nil {
			return err
		}
		return show(a, shrinks, func(w io.Writer) { printShrinks(w, shrinks) })
	})
}

func (a *app) recoverSpace() *cobra.Command {
	var quota int64
	cmd := a.online("recover-space", "Drop the history, defragment, and clear the NOSPACE alarm", 0, func(ctx context.Context, c *cluster.Cluster, _ []string) error {
		r, err := space.Recover(ctx, c, quota)
		if err != nil {
			return err
		}
		return show(a, r, func(w io.Writer) {
			printShrinks(w, r.Defragmented)
			fmt.Fprintf(w, "\nCompacted to revision %d. Alarms cleared: %d\n", r.CompactedTo, r.AlarmsCleared)
		})
	})
	cmd.Flags().Int64Var(&quota, "quota-backend-bytes", space.DefaultQuota, "the members' quota, for etcd 3.5, which does not tell it")
	return cmd
}

func printShrinks(w io.Writer, shrinks []space.Shrink) {
	fmt.Fprintln(w, "MEMBER\tBEFORE\tAFTER")
	for _, s := range shrinks {
		fmt.Fprintf(w, "%s\t%s\t%s\n", s.Member, space.Size(s.Before), space.Size(s.After))
	}
}
