package harness

import (
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Patience is how long Eventually and the start of a daemon may take. It only matters when a test fails.
const Patience = 90 * time.Second

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually calls check until it returns nil. After Patience it ends the test with check's last error.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	Within(t, Patience, what, check)
}

// Within is Eventually with a limit of the caller's.
func Within(t testing.TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	start := time.Now()
	for {
		err := check()
		if err == nil {
			return
		}
		waited := time.Since(start)
		if waited > limit {
			t.Fatalf("waited %v for this in vain: %s: %v", limit, what, err)
		}
		// Pausing for a share of the time so far keeps a measured wait within 5%, and a long one cheap.
		time.Sleep(min(max(waited/20, 5*time.Millisecond), 250*time.Millisecond))
	}
}

var portsTaken atomic.Int32

// Port returns a TCP port that no other caller gets. The suite has its network to itself, and these lie
// below the ephemeral and the NodePort ranges.
func Port() int { return 20000 + int(portsTaken.Add(1)) }

// Shared lets tests share a fixture, such as a cluster. The first call builds it, and it lives until
// the suite ends:
//
//	var cluster = harness.Shared(func(t testing.TB) *harness.Cluster { return harness.Start(t) })
func Shared[T any](build func(testing.TB) T) func(testing.TB) T {
	var (
		once      sync.Once
		built     bool
		fixture   T
		processes []*Process
	)
	return func(t testing.TB) T {
		t.Helper()
		t.Cleanup(func() {
			for _, p := range processes {
				p.logIfFailed(t)
			}
		})
		once.Do(func() {
			fixture = build(lasting{t, &processes})
			built = true
		})
		if !built {
			t.Fatal("the shared fixture failed to start in an earlier test")
		}
		return fixture
	}
}

// lasting is a test that leaves its cleaning up to Main.
type lasting struct {
	testing.TB
	processes *[]*Process
}

func (lasting) Cleanup(func()) {}

func (l lasting) TempDir() string {
	dir, err := os.MkdirTemp("", "shared")
	Must(l, err)
	return dir
}
