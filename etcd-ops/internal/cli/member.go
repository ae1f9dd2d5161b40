package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/members"
)

func (a *app) memberList() *cobra.Command {
	return a.online("list", "List the members", 0, func(ctx context.Context, c *cluster.Cluster, _ []string) error {
		state, err := c.Survey(ctx)
		if err != nil {
			return err
		}
		return show(a, state.Members, func(w io.Writer) {
			fmt.Fprintln(w, "ID\tNAME\tROLE\tPEER URLS\tCLIENT URLS\tHEALTH")
			for _, m := range state.Members {
				fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", m.ID, cmp.Or(m.Name, "-"), role(m),
					strings.Join(m.PeerURLs, ","), cmp.Or(strings.Join(m.ClientURLs, ","), "-"), health(m))
			}
		})
	})
}

func (a *app) memberAdd() *cobra.Command {
	var n members.Newcomer
	cmd := a.online("add NAME --peer-urls URL", "Add a learner, and promote it once it has caught up", 1, func(ctx context.Context, c *cluster.Cluster, args []string) error {
		n.Name = args[0]
		return a.showJoined(members.Add(ctx, c, n))
	})
	newcomerFlags(cmd, &n)
	return cmd
}

func (a *app) memberReplace() *cobra.Command {
	var n members.Newcomer
	cmd := a.online("replace OLD --peer-urls URL", "Put a new member in the place of one, given by name or ID", 1, func(ctx context.Context, c *cluster.Cluster, args []string) error {
		n.Name = cmp.Or(n.Name, args[0])
		return a.showJoined(members.Replace(ctx, c, args[0], n))
	})
	newcomerFlags(cmd, &n)
	cmd.Flags().StringVar(&n.Name, "name", "", "the new member's name (default: OLD)")
	return cmd
}

func newcomerFlags(cmd *cobra.Command, n *members.Newcomer) {
	cmd.Flags().StringSliceVar(&n.PeerURLs, "peer-urls", nil, "the new member's peer URLs (required)")
	cmd.Flags().DurationVar(&n.Wait, "wait", 10*time.Minute, "how long it may take to start and catch up; with 0, print its flags and leave it a learner")
}

func (a *app) showJoined(joined members.Joined, err error) error {
	if err != nil {
		return err
	}
	return show(a, joined, func(w io.Writer) {
		if joined.Learner {
			fmt.Fprintf(w, "%s is a learner. Start its etcd on an empty data folder with these flags, then run this command again without --wait=0:\n%s\n",
				joined.Name, strings.Join(joined.EtcdFlags, "\n"))
		} else {
			fmt.Fprintf(w, "%s (%s) is a voting member.\n", joined.Name, joined.ID)
		}
	})
}

func (a *app) memberRemove() *cobra.Command {
	return a.online("remove MEMBER", "Remove a member, given by name or ID", 1, func(ctx context.Context, c *cluster.Cluster, args []string) error {
		m, err := members.Remove(ctx, c, args[0])
		if err != nil {
			return err
		}
		return show(a, m, func(w io.Writer) { fmt.Fprintf(w, "Removed %s (%s).\n", m, m.ID) })
	})
}
