// Command demo is the example workload, and the tests' stand-in for a shell's small tools.
// With no arguments it answers HTTP on port 8080 with its pod's name.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

// A command's context ends on SIGTERM.
type command struct {
	name, usage string
	run         func(ctx context.Context, args []string) error
}

var commands = []command{
	{"serve", "[-listen ADDRESS] [-ready-file FILE]", serve},
	{"sleep", "[-ignore-term] [DURATION]", sleep},
	{"hold", "[-memory MIB] [-threads N]", hold},
	{"exit", "CODE [DELAY]", exit},
	{"echo", "WORD...", echo},
	{"cat", "[FILE...]", cat},
	{"write", "FILE TEXT", write},
	{"env", "[NAME...]", env},
	{"get", "[-count N] [-timeout DURATION] URL", get},
	{"lookup", "[-type srv|cname] NAME", lookup},
}

var errUsage = errors.New("wrong arguments")

func main() {
	name, args := "serve", os.Args[1:]
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		name, args = args[0], args[1:]
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	err := errUsage
	for _, command := range commands {
		if command.name == name {
			err = command.run(ctx, args)
		}
	}
	stop()
	if errors.Is(err, errUsage) {
		for _, command := range commands {
			fmt.Fprintln(os.Stderr, "usage: demo", command.name, command.usage)
		}
		os.Exit(2)
	} else if err != nil {
		fmt.Fprintf(os.Stderr, "demo %s: %v\n", name, err)
		os.Exit(1)
	}
}
