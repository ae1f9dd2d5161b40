package gather

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"
)

// onPipe runs a test on a connection with no buffer of its own, and a clock that needs no waiting.
func onPipe(t *testing.T, test func(t *testing.T, c *Conn, peer net.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		near, peer := net.Pipe()
		defer peer.Close()
		test(t, New(near), peer)
	})
}

// fill writes until that fails, and returns how much was accepted.
func fill(c *Conn) (total int, err error) {
	for block, n := make([]byte, 1000), 0; err == nil; total += n {
		n, err = c.Write(block)
	}
	return total, err
}

func TestAllThatWasWrittenArrivesInOrderAfterClose(t *testing.T) {
	onPipe(t, func(t *testing.T, c *Conn, peer net.Conn) {
		source := rand.NewChaCha8([32]byte{1})
		want, random := make([]byte, 20*room), rand.New(source)
		_, _ = source.Read(want)
		go func() {
			defer c.Close()
			for rest := want; len(rest) > 0; {
				n, err := c.Write(rest[:min(len(rest), 1+random.IntN(1<<random.IntN(19)))])
				if rest = rest[n:]; err != nil {
					t.Error(err)
					return
				}
			}
			_ = c.SetWriteDeadline(time.Now()) // as TLS does before it closes
		}()
		if got, err := io.ReadAll(peer); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%d of %d bytes arrived: %v", len(got), len(want), err)
		}
	})
}

func TestAStalledPeerHoldsLittleAndMeetsTheDeadline(t *testing.T) {
	onPipe(t, func(t *testing.T, c *Conn, _ net.Conn) {
		deadline := time.Now().Add(time.Minute)
		_ = c.SetDeadline(deadline)
		if held, err := fill(c); !errors.Is(err, os.ErrDeadlineExceeded) || held > 2*room+2000 || !time.Now().Equal(deadline) {
			t.Errorf("it took %d bytes, and ended %v before the deadline with %v", held, time.Until(deadline), err)
		}
	})
}

func TestCloseEndsReadsAndWritesAtOnceAndLingersNoLongerThanItSays(t *testing.T) {
	onPipe(t, func(t *testing.T, c *Conn, peer net.Conn) {
		ended, start := make(chan error), time.Now()
		go func() { _, err := fill(c); ended <- err }()
		go func() { _, err := c.Read(make([]byte, 1)); ended <- err }()
		synctest.Wait()
		_ = c.Close()
		for range 2 {
			if err := <-ended; !errors.Is(err, net.ErrClosed) || time.Since(start) > 0 {
				t.Errorf("a call ends after %v with %v", time.Since(start), err)
			}
		}
		if _, err := peer.Write([]byte("x")); !errors.Is(err, io.ErrClosedPipe) || time.Since(start) != linger {
			t.Errorf("the peer gets %v after %v", err, time.Since(start))
		}
	})
}

func TestAFailureShowsInALaterWrite(t *testing.T) {
	onPipe(t, func(t *testing.T, c *Conn, peer net.Conn) {
		_ = peer.Close()
		if _, err := fill(c); !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("got %v", err)
		}
	})
}
