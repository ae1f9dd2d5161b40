package harness

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Impl says whose daemon to run.
type Impl string

const (
	// Default is Kermo's, unless KERMO_PEER names the daemon ("apiserver,scheduler") or is "all".
	Default  Impl = ""
	Kermo    Impl = "kermo"
	Upstream Impl = "upstream"
)

// Resolve returns Kermo or Upstream for a daemon such as "controller-manager".
func (i Impl) Resolve(daemon string) Impl {
	if i != Default {
		return i
	}
	peers := strings.Split(os.Getenv("KERMO_PEER"), ",")
	if slices.Contains(peers, daemon) || slices.Contains(peers, "all") {
		return Upstream
	}
	return Kermo
}

// Binary returns the program of a daemon: apiserver, scheduler, controller-manager, kubelet or proxy.
func (i Impl) Binary(t testing.TB, daemon string) string {
	t.Helper()
	switch {
	case i.Resolve(daemon) == Kermo:
		return Bin(t, "kermo-"+daemon)
	case daemon == "kubelet":
		return PeerBin(t, daemon)
	default:
		return PeerBin(t, "kube-"+daemon)
	}
}

// Root returns the top of the repository. Builds use -trimpath, so it is found from the working directory.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	Must(t, err)
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.work")); err == nil {
			return dir
		}
	}
	t.Fatal("no go.work above the working directory: run the tests inside the repository")
	return ""
}

// Bin returns the path of a file in bin/, which must exist.
func Bin(t testing.TB, name string) string {
	t.Helper()
	return existing(t, filepath.Join(Root(t), "bin", name), "run `make build`")
}

// PeerBin returns the path of one of upstream's programs, in KERMO_PEER_DIR or where make installs them.
func PeerBin(t testing.TB, name string) string {
	t.Helper()
	dir := os.Getenv("KERMO_PEER_DIR")
	if dir == "" {
		dir = filepath.Join(Root(t), ".cache", "peer", "bin")
	}
	return existing(t, filepath.Join(dir, name), "run `make peer`, or set KERMO_PEER_DIR")
}

func existing(t testing.TB, path, advice string) string {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: %s", err, advice)
	}
	return path
}
