package main

import (
	"context"
	"os"
)

// write replaces a file's content.
func write(_ context.Context, args []string) error {
	if len(args) != 2 {
		return errUsage
	}
	return os.WriteFile(args[0], []byte(args[1]), 0o644)
}
