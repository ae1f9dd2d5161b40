package serve

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// onePipe is a listener with one connection, in memory so that time can be simulated.
type onePipe chan net.Conn

func (p onePipe) Accept() (net.Conn, error) {
	if conn, open := <-p; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}
func (p onePipe) Close() error   { close(p); return nil }
func (p onePipe) Addr() net.Addr { return &net.UnixAddr{Name: "pipe"} }

func TestStalledClientsAreDroppedAndStreamsAreNot(t *testing.T) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/follow":
			select {
			case <-time.After(time.Hour):
				_, _ = io.WriteString(w, "late")
			case <-r.Context().Done():
			}
		case "/upgrade":
			conn, _, _ := http.NewResponseController(w).Hijack()
			time.AfterFunc(time.Hour, func() { _, _ = io.WriteString(conn, "late"); _ = conn.Close() })
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	})
	for name, c := range map[string]struct {
		sent, ends string
		after      time.Duration
	}{
		"silent":      {"", "", 30 * time.Second},
		"half a head": {"GET / HTTP/1.1\r\nHost: a\r\n", "", 30 * time.Second},
		"half a body": {"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{", "", 30 * time.Second},
		"idle":        {"GET / HTTP/1.1\r\nHost: a\r\n\r\n", "", 90 * time.Second},
		"long answer": {"GET /follow HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", "late", time.Hour},
		"upgraded":    {"POST /upgrade HTTP/1.1\r\nHost: a\r\n\r\n", "late", time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client, server := net.Pipe()
				defer client.Close()
				listener, start := make(onePipe, 1), time.Now()
				listener <- server
				ctx, stop := context.WithCancel(t.Context())
				ended := make(chan error)
				go func() { ended <- HTTP(ctx, listener, handler) }()
				_ = client.SetDeadline(start.Add(2 * time.Hour))
				_, _ = io.WriteString(client, c.sent)
				got, err := io.ReadAll(client)
				if took := time.Since(start); err != nil || took.Truncate(time.Second) != c.after || !strings.HasSuffix(string(got), c.ends) {
					t.Errorf("closed after %v with %q and %v, want %v and %q", took, got, err, c.after, c.ends)
				}
				if stop(); <-ended != nil {
					t.Error("the server did not stop cleanly")
				}
			})
		})
	}
}
