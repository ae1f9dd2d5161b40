package serving

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"strings"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/request"
)

// lastWords is the time after a request's deadline in which its error can still be sent.
const lastWords = 5 * time.Second

// frame does for every request what comes before access checks and after the answer.
func (s *Server) frame(next http.Handler, known func(*request.Info) bool) http.Handler {
	strictTransport := strings.Join(s.options.StrictTransport, "; ")
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		start, info, recorder := time.Now(), request.Parse(r), &recorder{ResponseWriter: w}
		ctx, cancel, err := s.bound(request.With(r.Context(), info), info, w, r)
		defer cancel()
		r = r.WithContext(ctx)

		w.Header().Set("Cache-Control", "no-cache, private")
		if strictTransport != "" {
			w.Header().Set("Strict-Transport-Security", strictTransport)
		}
		if r.Method != http.MethodGet {
			growStack()
		}
		measured := beginMeasuring(info, r, known(info))
		defer func() {
			elapsed := time.Since(start)
			measured.end(recorder.code, elapsed)
			s.Clients.count(start.Sub(born)+elapsed, info, r, recorder.code)
			s.logRequest(r, info, recorder.code, elapsed)
		}()
		defer s.contain(recorder, r)
		if err != nil {
			request.Fail(recorder, r, err)
			return
		}
		next.ServeHTTP(recorder, r)
	})
}

// growStack takes a new goroutine's stack to the size that a write needs in one step, while it is
// shallow. Left alone it doubles several times deep in the request, and each time every frame is walked.
//
//go:noinline
func growStack() {
	var room [20 << 10]byte
	runtime.KeepAlive(&room)
}

// bound gives a request its end: a deadline, or for a long-running one the server's stop.
func (s *Server) bound(ctx context.Context, info *request.Info, w http.ResponseWriter, r *http.Request) (context.Context, func(), error) {
	timeout := s.options.RequestTimeout
	if info.LongRunning() {
		if info.Subresource != "proxy" { // whose body may be a stream
			endBody(w, r, timeout)
		}
		ctx, cancel := context.WithCancel(ctx)
		stop := context.AfterFunc(s.draining, cancel)
		return ctx, func() { stop(); cancel(); endBody(w, r, s.options.RequestTimeout) }, nil
	}
	if text := info.Query.Get("timeout"); text != "" {
		asked, err := time.ParseDuration(text)
		if err != nil {
			endBody(w, r, timeout)
			return ctx, func() {}, apierrors.NewBadRequest(fmt.Sprintf("timeout must be a duration such as 30s, not %q", text))
		}
		if asked > 0 {
			timeout = min(timeout, asked)
		}
	}
	deadline := time.Now().Add(timeout)
	endBody(w, r, timeout)
	_ = http.NewResponseController(w).SetWriteDeadline(deadline.Add(lastWords)) // it fails only on a closed connection
	ctx, cancel := context.WithDeadline(ctx, deadline)
	return ctx, cancel, nil
}

// endBody limits how long a client can stall in its body. That matters for a body that nothing wants too, since
// net/http reads it before it answers.
func endBody(w http.ResponseWriter, r *http.Request, within time.Duration) {
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(within)) // it fails only on a closed connection
	}
}

// contain turns a panic into the failure of its one request.
func (s *Server) contain(w *recorder, r *http.Request) {
	cause := recover()
	if cause == nil {
		return
	}
	if err, _ := cause.(error); !errors.Is(err, http.ErrAbortHandler) {
		s.log.Error("a request panicked", zap.String("method", r.Method), zap.String("path", r.URL.Path), zap.Any("cause", cause), zap.Stack("stack"))
	}
	if w.code != 0 {
		panic(http.ErrAbortHandler) // part of an answer is out, and must not pass for the whole
	}
	request.Fail(w, r, errors.New("the request hit a fault in the apiserver, whose log has the details"))
}

func (s *Server) logRequest(r *http.Request, info *request.Info, code int, elapsed time.Duration) {
	entry := s.log.Check(zap.DebugLevel-2, "request") // -v=3
	if entry == nil {
		return
	}
	var user string
	if info.User != nil {
		user = info.User.GetName()
	}
	entry.Write(zap.String("verb", info.Verb), zap.String("path", info.Path), zap.Int("code", code), zap.Duration("took", elapsed),
		zap.String("user", user), zap.String("agent", r.UserAgent()), zap.String("from", r.RemoteAddr))
}

// recorder notes the code of an answer.
type recorder struct {
	http.ResponseWriter
	code int
}

func (r *recorder) WriteHeader(code int) {
	r.code = code
	r.ResponseWriter.WriteHeader(code)
}

func (r *recorder) Write(data []byte) (int, error) {
	if r.code == 0 {
		r.code = http.StatusOK
	}
	return r.ResponseWriter.Write(data)
}

func (r *recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }

// The streaming libraries assert Flusher and Hijacker, and do not unwrap.

func (r *recorder) Flush() { _ = r.FlushError() }

func (r *recorder) FlushError() error { return http.NewResponseController(r.ResponseWriter).Flush() }

func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	r.code = http.StatusSwitchingProtocols
	return http.NewResponseController(r.ResponseWriter).Hijack()
}
