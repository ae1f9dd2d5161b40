package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"
)

// get prints what a URL answers, on a new connection each time, and stops at the first failure.
func get(_ context.Context, args []string) error {
	flags := flag.NewFlagSet("get", flag.ExitOnError)
	count := flags.Int("count", 1, "how many requests to make")
	timeout := flags.Duration("timeout", 5*time.Second, "how long one request may take")
	if err := flags.Parse(args); err != nil || flags.NArg() != 1 {
		return errUsage
	}
	client := &http.Client{Timeout: *timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	for range *count {
		response, err := client.Get(flags.Arg(0))
		if err != nil {
			return err
		}
		_, err = io.Copy(os.Stdout, response.Body)
		response.Body.Close()
		if err != nil {
			return err
		}
		if response.StatusCode >= http.StatusBadRequest {
			return fmt.Errorf("%s answered %s", flags.Arg(0), response.Status)
		}
	}
	return nil
}
