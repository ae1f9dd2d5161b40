// Command kermoadm makes clusters: on real hosts with init and join, and on one machine with local.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"kermo.dev/bootstrap/internal/cli"
)

func main() {
	// Files get the modes that the code names, whatever the caller's umask.
	syscall.Umask(0o022)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	// A second signal ends even a step that does not watch the context.
	context.AfterFunc(ctx, stop)
	err := cli.New().ExecuteContext(ctx)
	var status cli.ExitStatus
	if errors.As(err, &status) {
		os.Exit(int(status))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "kermoadm:", err)
		os.Exit(1)
	}
}
