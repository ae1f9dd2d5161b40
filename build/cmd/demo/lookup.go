package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"strings"
)

// lookup prints the addresses of a DNS name, or its records of another type.
func lookup(ctx context.Context, args []string) (err error) {
	flags := flag.NewFlagSet("lookup", flag.ExitOnError)
	kind := flags.String("type", "", "srv or cname, in place of addresses")
	if err := flags.Parse(args); err != nil || flags.NArg() != 1 {
		return errUsage
	}
	var answers []string
	switch name := flags.Arg(0); *kind {
	case "":
		answers, err = net.DefaultResolver.LookupHost(ctx, name)
	case "cname":
		name, err = net.DefaultResolver.LookupCNAME(ctx, name)
		answers = []string{name}
	case "srv":
		var records []*net.SRV
		_, records, err = net.DefaultResolver.LookupSRV(ctx, "", "", name)
		for _, record := range records {
			answers = append(answers, fmt.Sprintf("%s:%d", record.Target, record.Port))
		}
	default:
		return errUsage
	}
	if err != nil {
		return err
	}
	_, err = fmt.Println(strings.Join(answers, "\n"))
	return err
}
