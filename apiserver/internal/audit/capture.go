package audit

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"sync"

	auditapi "k8s.io/apiserver/pkg/apis/audit"

	"kermo.dev/apiserver/internal/budget"
)

// A longer body is left out of its event, so that auditing large lists cannot exhaust memory.
const maxBody = 4 << 20

type capturedBody struct {
	data    []byte
	tooLong bool
	// claim is that of a request's body, and zero for an answer's.
	claim budget.Claim
}

// sentBody captures a request's body. A proxy's transport may still read that after the request has ended.
type sentBody struct {
	capturedBody
	mu    sync.Mutex
	ended bool
}

// Write fails, and the request with it, if there is no memory for the copy: load must not hide a body from the log.
func (b *sentBody) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended || b.tooLong {
		return len(p), nil
	}
	if err := b.claim.Hold(len(b.data) + len(p)); err != nil {
		b.data, b.tooLong = nil, true
		b.claim.Release()
		return len(p), err
	}
	return b.capturedBody.Write(p)
}

// end returns what was captured. The caller releases its claim.
func (b *sentBody) end() *capturedBody {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ended = true
	return &b.capturedBody
}

func (b *capturedBody) Write(p []byte) (int, error) {
	if b.tooLong = b.tooLong || len(b.data)+len(p) > maxBody; b.tooLong {
		b.data = nil
	} else {
		b.data = append(b.data, p...)
	}
	return len(p), nil
}

// capture arranges to keep the bodies that the level asks for.
func (rec *record) capture(w http.ResponseWriter, r *http.Request) {
	rec.response = &responseWriter{ResponseWriter: w}
	if !rec.info.IsResource || rec.info.LongRunning() {
		return
	}
	if rec.Level.GreaterOrEqual(auditapi.LevelRequest) {
		rec.requestBody, rec.requestType = new(sentBody), r.Header.Get("Content-Type")
		rec.requestBody.claim = rec.registry.Claim(rec.info.User)
		r.Body = struct {
			io.Reader
			io.Closer
		}{io.TeeReader(r.Body, rec.requestBody), r.Body}
	}
	if rec.Level == auditapi.LevelRequestResponse {
		rec.response.body = new(capturedBody)
		r.Header.Del("Accept-Encoding")
	}
}

// responseWriter notes the status, and keeps the body if it is wanted or explains a failure.
type responseWriter struct {
	http.ResponseWriter
	code    int
	body    *capturedBody
	started func()
}

func (w *responseWriter) start(code int) {
	if w.code != 0 {
		return
	}
	if w.code = code; code >= http.StatusBadRequest && w.body == nil {
		w.body = new(capturedBody)
	}
	w.started()
}

func (w *responseWriter) WriteHeader(code int) {
	w.start(code)
	w.ResponseWriter.WriteHeader(code)
}

func (w *responseWriter) Write(p []byte) (int, error) {
	if w.start(http.StatusOK); w.body != nil {
		_, _ = w.body.Write(p) // it cannot fail
	}
	return w.ResponseWriter.Write(p)
}

func (w *responseWriter) Flush() {
	w.start(http.StatusOK)
	_ = http.NewResponseController(w.ResponseWriter).Flush() // the next write reports a client that is gone
}

func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.start(http.StatusSwitchingProtocols)
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
