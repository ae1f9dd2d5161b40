package access

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"time"

	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/request"
)

const sessionsTimeout = 2 * time.Second

// upgrades reports whether r may take its connection over, as exec does.
func upgrades(r *http.Request) bool { return len(r.Header["Upgrade"]) > 0 }

// serveOpenEnded ends a request when its certificate is revoked. It also closes a connection that was taken
// over when the server drains: the libraries that relay one heed no context.
func (g *Guard) serveOpenEnded(w http.ResponseWriter, r *http.Request, identity authn.Identity, next http.Handler) {
	life := r.Context()
	longRunning := request.From(life).LongRunning()
	if !longRunning { // a stream of an aggregated server, under any name, outlives the request's deadline
		life = context.WithoutCancel(life)
	}
	life, end := context.WithCancel(life)
	defer end()
	if identity.Revocable() {
		defer g.authenticator.OnRevocation(identity, end)()
	}
	if longRunning {
		r = r.WithContext(life)
	}
	if upgrades(r) {
		w = closingHijacker{w, life}
	}
	next.ServeHTTP(w, r)
}

// awaitSessions gives those requests the time to be audited, since the HTTP server's stop does not wait for them.
func (g *Guard) awaitSessions() {
	for start := time.Now(); g.sessions.Load() > 0 && time.Since(start) < sessionsTimeout; {
		time.Sleep(10 * time.Millisecond)
	}
}

// closingHijacker closes the connection that it hands out when a context ends.
type closingHijacker struct {
	http.ResponseWriter
	ctx context.Context
}

func (w closingHijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffer, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		context.AfterFunc(w.ctx, func() { conn.Close() })
	}
	return conn, buffer, err
}

func (w closingHijacker) Unwrap() http.ResponseWriter { return w.ResponseWriter }
