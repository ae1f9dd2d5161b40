package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
)

// exit ends with the given status, after an optional delay.
func exit(ctx context.Context, args []string) error {
	if len(args) < 1 || len(args) > 2 {
		return errUsage
	}
	code, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	if len(args) == 2 {
		if err := sleep(ctx, args[1:]); err != nil {
			return err
		}
	}
	fmt.Println("exiting with", code)
	os.Exit(code)
	return nil
}
