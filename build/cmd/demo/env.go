package main

import (
	"context"
	"fmt"
	"os"
	"strings"
)

// env prints the values of the named variables, or else the whole environment.
func env(_ context.Context, names []string) error {
	if len(names) == 0 {
		fmt.Println(strings.Join(os.Environ(), "\n"))
	}
	for _, name := range names {
		value, set := os.LookupEnv(name)
		if !set {
			return fmt.Errorf("%s is not set", name)
		}
		fmt.Println(value)
	}
	return nil
}
