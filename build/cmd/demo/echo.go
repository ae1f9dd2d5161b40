package main

import (
	"context"
	"fmt"
	"strings"
)

// echo prints its arguments on one line.
func echo(_ context.Context, args []string) error {
	_, err := fmt.Println(strings.Join(args, " "))
	return err
}
