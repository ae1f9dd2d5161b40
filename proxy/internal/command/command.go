// Package command runs the host's packet-filter programs, with a deadline and a readable error.
package command

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

const (
	deadline     = 5 * time.Minute // a full load of a very large cluster takes tens of seconds
	longestError = 600             // nft quotes the offending line, which can hold thousands of elements
)

// Run gives input to a program and returns its standard output.
func Run(ctx context.Context, input []byte, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &stdout, &stderr
	if err := cmd.Run(); err != nil {
		said := strings.TrimSpace(stderr.String())
		return "", fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, said[:min(len(said), longestError)])
	}
	return stdout.String(), nil
}

// Exists reports whether program is on the PATH.
func Exists(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}
