package main

import (
	"context"
	"fmt"
	"net"
	"strings"
)

// lookup prints the addresses of a DNS name.
func lookup(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return errUsage
	}
	addresses, err := net.DefaultResolver.LookupHost(ctx, args[0])
	if err != nil {
		return err
	}
	_, err = fmt.Println(strings.Join(addresses, "\n"))
	return err
}
