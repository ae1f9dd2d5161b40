package drain

import (
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitEndsASecondAfterTheLastConnectionWithinItsBounds(t *testing.T) {
	for _, c := range []struct{ busy, limit, want time.Duration }{
		{0, time.Minute, time.Second},
		{3 * time.Second, time.Minute, 4 * time.Second},
		{time.Hour, time.Minute, 5 * time.Second},
		{time.Hour, 2 * time.Second, 2 * time.Second},
		{0, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			Wait(t.Context(), c.limit, func() int64 { return min(time.Since(began), c.busy).Milliseconds() })
			if got := time.Since(began); got != c.want {
				t.Errorf("%+v: waited %v", c, got)
			}
		})
	}
}

func TestDatagramsOfBothFamiliesCount(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		socket, err := net.ListenPacket("udp", address)
		if err != nil {
			t.Fatalf("the test needs a loopback address of each family: %v", err)
		}
		defer socket.Close()
		const sent = 500 // far more than the host's other programs get meanwhile
		before := Arrivals(os.Getpid(), true)
		for range sent {
			if _, err = socket.WriteTo([]byte{1}, socket.LocalAddr()); err == nil {
				_, _, err = socket.ReadFrom(make([]byte, 1))
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		if got := Arrivals(os.Getpid(), true) - before; got < sent {
			t.Errorf("%s: counted %d of %d", address, got, sent)
		}
	}
}
