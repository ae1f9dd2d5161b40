package main

import (
	"context"
	"flag"
	"time"
)

// sleep waits for the duration, or for ever.
func sleep(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("sleep", flag.ExitOnError)
	ignoreTerm := flags.Bool("ignore-term", false, "sleep on through SIGTERM")
	if err := flags.Parse(args); err != nil {
		return err
	}
	var over <-chan time.Time
	if flags.NArg() > 0 {
		duration, err := time.ParseDuration(flags.Arg(0))
		if err != nil {
			return err
		}
		over = time.After(duration)
	}
	if *ignoreTerm {
		ctx = context.WithoutCancel(ctx)
	}
	select {
	case <-over:
	case <-ctx.Done():
	}
	return nil
}
