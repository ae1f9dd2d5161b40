package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"kermo.dev/etcd-ops/internal/bucket"
	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/snapshot"
	"kermo.dev/etcd-ops/internal/space"
)

func (a *app) save() *cobra.Command {
	return a.online("save FILE", "Save and verify a snapshot", 1, func(ctx context.Context, c *cluster.Cluster, args []string) error {
		state, err := c.Survey(ctx)
		if err != nil {
			return err
		}
		source, current, err := snapshot.Source(state)
		if err != nil {
			return err
		}
		if !current {
			say("Warning: no member is healthy, so this snapshot of %s may lack the last writes.", source)
		}
		info, err := saveWithBar(ctx, source, args[0])
		if err != nil {
			return err
		}
		return show(a, info, func(w io.Writer) { fmt.Fprintln(w, "Saved", describe(info)) })
	})
}

func saveWithBar(ctx context.Context, source *cluster.Member, path string) (snapshot.Info, error) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return snapshot.Save(ctx, source, path, nil)
	}
	const width, clearLine = 40, "\r\033[K"
	defer fmt.Fprint(os.Stderr, clearLine)
	drawn := -1
	return snapshot.Save(ctx, source, path, func(done, total int64) {
		if filled := int(done * width / max(total, 1)); filled != drawn {
			drawn = filled
			fmt.Fprintf(os.Stderr, "%s[%-*s] %s of %s", clearLine, width, strings.Repeat("=", filled), space.Size(done), space.Size(total))
		}
	})
}

func describe(info snapshot.Info) string {
	return fmt.Sprintf("%s: %s, %d keys, revision %d", info.Path, space.Size(info.Bytes), info.Keys, info.Revision)
}

func (a *app) verify() *cobra.Command {
	return &cobra.Command{Use: "verify FILE", Short: "Check a snapshot's checksum and structure", Args: exactly(1),
		RunE: func(_ *cobra.Command, args []string) error {
			info, err := snapshot.Verify(args[0])
			if err != nil {
				return err
			}
			return show(a, info, func(w io.Writer) { fmt.Fprintln(w, "Verified", describe(info)) })
		}}
}

func (a *app) list() *cobra.Command {
	var dir string
	var storage bucket.Options
	cmd := &cobra.Command{Use: "list", Short: "List the snapshots in a folder and a bucket, oldest first", Args: exactly(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			b, err := bucket.Open(storage)
			if err != nil {
				return err
			}
			found, err := snapshot.List(dir)
			if b != nil && (err == nil || errors.Is(err, fs.ErrNotExist) && !cmd.Flags().Changed("snapshot-dir")) {
				ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
				defer cancel()
				var remote []snapshot.Stored
				remote, err = b.List(ctx)
				found = snapshot.ByAge(append(found, remote...))
			}
			if err != nil {
				return err
			}
			return show(a, append([]snapshot.Stored{}, found...), func(w io.Writer) {
				fmt.Fprintln(w, "TAKEN\tSIZE\tLOCATION")
				for _, s := range found {
					fmt.Fprintf(w, "%s\t%s\t%s\n", s.Taken.Format(time.RFC3339), space.Size(s.Bytes), s.Location)
				}
			})
		}}
	cmd.Flags().StringVar(&dir, "snapshot-dir", snapshot.DefaultDir, "folder whose *.db files are listed")
	storage.AddFlags(cmd.Flags())
	return cmd
}

func (a *app) restore() *cobra.Command {
	var to snapshot.Target
	cmd := &cobra.Command{Use: "restore FILE --data-dir DIR", Short: "Make a member's data folder from a snapshot", Args: exactly(1),
		RunE: func(_ *cobra.Command, args []string) error {
			r, err := snapshot.Restore(args[0], to)
			if err != nil {
				return err
			}
			if to.MinRevision == 0 && !to.Alone() {
				say("Warning: if the cluster was restored since this snapshot was taken, its clients have seen higher revisions. "+
					"Then restore every member with --min-revision=%d.", snapshot.RevisionAt(time.Now()))
			}
			return a.showRestored(r, "Start its etcd on that folder once every old member is stopped.")
		}}
	restoreFlags(cmd, &to)
	flags := cmd.Flags()
	flags.StringVar(&to.Name, "name", "default", "the member's name")
	flags.StringSliceVar(&to.PeerURLs, "initial-advertise-peer-urls", []string{"http://localhost:2380"}, "the member's peer URLs")
	flags.StringVar(&to.InitialCluster, "initial-cluster", "", "NAME=PEER-URL of every member, with commas between (default: this member alone)")
	flags.StringVar(&to.Token, "initial-cluster-token", "etcd-cluster", "tells this cluster from others with the same members")
	return cmd
}

func restoreFlags(cmd *cobra.Command, to *snapshot.Target) {
	cmd.Flags().StringVar(&to.DataDir, "data-dir", "", "folder to make, which must be missing or empty (required)")
	cmd.Flags().Uint64Var(&to.Bump, "bump-revision", snapshot.DefaultBump, "revisions to skip, at the least")
	cmd.Flags().Uint64Var(&to.MinRevision, "min-revision", 0, "the lowest revision to start at, the same for all members (default for a single member: the time in microseconds)")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if to.DataDir == "" {
			return errors.New("--data-dir is required")
		}
		return nil
	}
}

func (a *app) showRestored(r snapshot.Restored, next string) error {
	return show(a, r, func(w io.Writer) {
		fmt.Fprintf(w, "Restored %d keys into %s at revision %d, as the member %s of %s.\n%s\n", r.Snapshot.Keys, r.DataDir, r.Revision, r.Name, r.InitialCluster, next)
	})
}
