package cli

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/space"
)

type statusReport struct {
	*cluster.State
	Quorum             bool        `json:"quorum"`
	FailuresSurvivable int         `json:"failuresSurvivable"`
	Warnings           []string    `json:"warnings"`
	Usage              []space.Use `json:"usage"`
}

func (a *app) status() *cobra.Command {
	var top int
	cmd := a.online("status", "Show the members' health, and what takes the space", 0, func(ctx context.Context, c *cluster.Cluster, _ []string) error {
		state, err := c.Survey(ctx)
		if err != nil {
			return err
		}
		r := statusReport{State: state, Quorum: state.Spare() >= 0, FailuresSurvivable: max(state.Spare(), 0), Warnings: state.Warnings(), Usage: []space.Use{}}
		if from := state.Find(func(m *cluster.Member) bool { return m.Healthy }); from != nil && top > 0 {
			uses, err := space.Usage(ctx, from)
			if err != nil {
				r.Warnings = append(r.Warnings, err.Error())
			}
			r.Usage = append(r.Usage, uses[:min(top, len(uses))]...)
		}
		if err := show(a, r, r.print); err != nil {
			return err
		}
		if len(state.Alarms) > 0 || state.Find(func(m *cluster.Member) bool { return !m.Healthy && !m.Learner }) != nil {
			return errors.New("the cluster needs attention")
		}
		return nil
	})
	cmd.Flags().IntVar(&top, "top", 10, "how many of the largest types to show; 0 spares etcd the reading of every key")
	return cmd
}

func role(m *cluster.Member) string {
	switch {
	case m.Learner:
		return "learner"
	case m.Leader:
		return "leader"
	case m.Healthy:
		return "follower"
	}
	return "voter"
}

func health(m *cluster.Member) string {
	if m.Healthy {
		return "healthy"
	}
	return m.Problem
}

func (r statusReport) print(w io.Writer) {
	fmt.Fprintln(w, "MEMBER\tROLE\tVERSION\tTERM\tREVISION\tSIZE\tIN USE\tLATENCY\tHEALTH")
	for _, m := range r.Members {
		figures := "-\t-\t-\t-\t-\t-"
		if m.Conn != nil {
			figures = fmt.Sprintf("%s\t%d\t%d\t%s\t%s\t%.1f ms", m.Version, m.Term, m.Revision, space.Size(m.Size), space.Size(m.SizeInUse), m.LatencySeconds*1000)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", m, role(m), figures, health(m))
	}
	if r.Quorum {
		fmt.Fprintf(w, "\nFailures that the cluster can still survive: %d\n", r.FailuresSurvivable)
	} else {
		fmt.Fprintln(w, "\nToo few members are healthy for a quorum. Start them again, or see `recover-quorum`.")
	}
	for _, alarm := range r.Alarms {
		advice := map[string]string{"NOSPACE": "writes are refused until `recover-space`", "CORRUPT": "replace that member"}[alarm.Kind]
		who := alarm.Member.String()
		if m := r.Member(alarm.Member); m != nil {
			who = m.String()
		}
		fmt.Fprintf(w, "Alarm: %s on %s: %s\n", alarm.Kind, who, advice)
	}
	for _, warning := range r.Warnings {
		fmt.Fprintln(w, "Warning:", warning)
	}
	if len(r.Usage) > 0 {
		fmt.Fprintln(w, "\nTYPE\tOBJECTS\tSIZE")
	}
	for _, use := range r.Usage {
		fmt.Fprintf(w, "%s\t%d\t%s\n", use.Type, use.Objects, space.Size(use.Bytes))
	}
}
