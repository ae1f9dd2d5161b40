// Command kermo-etcd-ops keeps etcd healthy, backs it up and restores it.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"kermo.dev/etcd-ops/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := cli.New().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "kermo-etcd-ops:", err)
		os.Exit(1)
	}
}
