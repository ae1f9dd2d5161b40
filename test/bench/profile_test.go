//go:build bench

package bench

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

// profile has one of Kermo's daemons profile its processor time, if KERMO_BENCH_PROFILE names a folder,
// until the function returned is called. A profile's length is fixed at its start, so there is a file
// for every two seconds: give all of one name to `go tool pprof`.
func (r *run) profile(t *testing.T, c *harness.Cluster, d *harness.Daemon, name string) (stop func()) {
	dir := os.Getenv("KERMO_BENCH_PROFILE")
	if dir == "" || r.impl != harness.Kermo {
		return func() {}
	}
	harness.Must(t, os.MkdirAll(dir, 0o755))
	admin := c.CA.Client(t, "profiler", "system:masters").TLS(t)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{admin}}}}
	save := func(path, file string) error {
		response, err := client.Get(d.URL + "/debug/pprof/" + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		data, err := io.ReadAll(response.Body)
		if err != nil || response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %.200s: %w", response.Status, data, err)
		}
		return os.WriteFile(filepath.Join(dir, strings.ReplaceAll(name, " ", "-")+file), data, 0o644)
	}
	harness.Eventually(t, "the daemon serves profiles", func() error { return save("heap", ".heap") })
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() {
		var err error
		for i := 0; err == nil && ctx.Err() == nil; i++ {
			err = save("profile?seconds=2", fmt.Sprintf(".%d.cpu", i))
		}
		ended <- err
	}()
	return func() {
		cancel()
		harness.Must(t, <-ended)
		harness.Must(t, save("heap", ".heap"))
	}
}
