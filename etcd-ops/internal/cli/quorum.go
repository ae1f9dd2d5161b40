package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/snapshot"
)

// recoverQuorum changes nothing that exists: the survivor's own folder stays as the way back.
func (a *app) recoverQuorum() *cobra.Command {
	var to snapshot.Target
	var confirmed string
	cmd := a.online("recover-quorum --data-dir DIR", "Found a new cluster from the survivor of one that has lost most members for good", 0,
		func(ctx context.Context, c *cluster.Cluster, _ []string) error {
			if err := snapshot.CheckEmpty(to.DataDir); err != nil {
				return err
			}
			survivor, err := findSurvivor(ctx, c)
			if err != nil {
				return err
			}
			if err := confirm(ctx, survivor, confirmed); err != nil {
				return err
			}
			beside := filepath.Clean(to.DataDir) + "-" + snapshot.NameAt(time.Now())
			if _, err := saveWithBar(ctx, survivor, beside); err != nil {
				return err
			}
			say("The data of %s is saved as %s.", survivor, beside)
			to.Name, to.PeerURLs, to.Token = survivor.Name, survivor.PeerURLs, "recover-quorum"
			r, err := snapshot.Restore(beside, to)
			if err != nil {
				return err
			}
			return a.showRestored(r, "Stop every old member, start this one on that folder, and bring in others with `member add`.")
		})
	restoreFlags(cmd, &to)
	cmd.Flags().StringVar(&confirmed, "confirm", "", "the survivor's name, in place of typing it")
	return cmd
}

func findSurvivor(ctx context.Context, c *cluster.Cluster) (*cluster.Member, error) {
	state, err := c.Survey(ctx)
	if err != nil {
		return nil, err
	}
	survivor, healthy, err := snapshot.Source(state)
	running := state.Select(func(m *cluster.Member) bool { return m.Conn != nil && !m.Learner })
	switch {
	case healthy:
		return nil, errors.New("the cluster has a quorum: use `member replace` for members that are lost")
	case len(running) > len(state.Voters())/2:
		return nil, fmt.Errorf("enough members for a quorum are running, so look at the network between them: %s", state.Problems())
	}
	return survivor, err
}

func confirm(ctx context.Context, survivor *cluster.Member, answer string) error {
	say("%s has got furthest, to revision %d. Later writes, which only the lost members hold, will be gone.", survivor, survivor.Revision)
	if answer == "" && term.IsTerminal(int(os.Stdin.Fd())) {
		fmt.Fprint(os.Stderr, "Type its name to go on: ")
		typed := make(chan string, 1)
		go func() { // it ends with the process
			line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
			typed <- strings.TrimSpace(line)
		}()
		select {
		case answer = <-typed:
		case <-ctx.Done():
		}
	}
	if answer != survivor.Name {
		return fmt.Errorf("nothing was done: confirm with --confirm=%s", survivor.Name)
	}
	return nil
}
