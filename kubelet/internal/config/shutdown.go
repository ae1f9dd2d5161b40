package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// CriticalPriority is the least priority of a pod that the node or the cluster depends on.
const CriticalPriority = 2_000_000_000

// A ShutdownStage is the time that pods get to stop before the host goes down. It is for those from
// its Priority up to that of the next stage; the first stage also takes all below.
type ShutdownStage struct {
	Priority int32
	Grace    time.Duration
}

func (c *Config) parseShutdown() error {
	all, critical := c.ShutdownGracePeriod.Duration, c.ShutdownGracePeriodCriticalPods.Duration
	switch {
	case len(c.ShutdownGracePeriodByPodPriority) > 0 && (all != 0 || critical != 0):
		return errors.New("set either shutdownGracePeriodByPodPriority or shutdownGracePeriod and shutdownGracePeriodCriticalPods, not both")
	case critical < 0 || all < critical:
		return fmt.Errorf("shutdownGracePeriodCriticalPods (%v) is a part of shutdownGracePeriod (%v), so it must lie between 0 and that", critical, all)
	case all > 0:
		c.ShutdownStages = []ShutdownStage{{0, all - critical}, {CriticalPriority, critical}}
	}
	for _, stage := range c.ShutdownGracePeriodByPodPriority {
		if seconds := stage.ShutdownGracePeriodSeconds; seconds < 0 || seconds > 1<<24 {
			return fmt.Errorf("shutdownGracePeriodByPodPriority: %d is not a sensible number of seconds", seconds)
		}
		c.ShutdownStages = append(c.ShutdownStages, ShutdownStage{stage.Priority, time.Duration(stage.ShutdownGracePeriodSeconds) * time.Second})
	}
	slices.SortStableFunc(c.ShutdownStages, func(a, b ShutdownStage) int { return cmp.Compare(a.Priority, b.Priority) })
	return nil
}
