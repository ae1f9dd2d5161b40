package serving

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/staging/gather"
)

// Server is an open port.
type Server struct {
	// Clients is the handler of /debug/clients.
	Clients Clients

	options  Options
	listener net.Listener
	log      *zap.Logger
	// draining ends when long-running requests are to end.
	draining context.Context
}

// Listen opens the port. Connections wait until Serve.
func Listen(o Options, log *zap.Logger) (*Server, error) {
	if err := o.check(); err != nil {
		return nil, err
	}
	config, err := o.tlsConfig()
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(o.BindAddress.String(), strconv.Itoa(o.SecurePort)))
	if err != nil {
		return nil, fmt.Errorf("opening --secure-port: %w", err)
	}
	return &Server{options: o, listener: tls.NewListener(gather.Listener{Listener: listener}, config), log: log}, nil
}

// Serve answers requests until ctx ends. It then ends the long-running ones, cleanly, and gives the
// others until their deadline. Requests for which known is true are counted under their resource.
func (s *Server) Serve(ctx context.Context, handler http.Handler, known func(*request.Info) bool) error {
	errorLog, err := zap.NewStdLogAt(s.log, zap.DebugLevel) // mostly handshakes that probes drop
	if err != nil {
		return err
	}
	s.draining = ctx
	server := &http.Server{
		Handler:           s.frame(handler, known),
		ConnContext:       func(ctx context.Context, _ net.Conn) context.Context { return request.WithConnection(ctx) },
		ReadHeaderTimeout: 30 * time.Second,
		IdleTimeout:       90 * time.Second,
		ErrorLog:          errorLog,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          cmp.Or(s.options.MaxStreams, 1000),
			MaxReadFrameSize:              256 << 10,
			MaxReceiveBufferPerStream:     256 << 10,
			MaxReceiveBufferPerConnection: 4<<20 - 1,
			MaxEncoderHeaderTableSize:     1 << 10, // holds the headers that repeat; more would fill with dates and lengths
			// A peer that has gone silent, or reads nothing, gives up its watches.
			SendPingTimeout:  time.Minute,
			WriteByteTimeout: time.Minute,
		},
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(s.listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serving on %s: %w", s.listener.Addr(), err)
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), min(s.options.RequestTimeout, 20*time.Second))
	defer cancel()
	if server.Shutdown(grace) != nil {
		s.log.Warn("closing connections whose requests did not finish in time")
		return server.Close()
	}
	return nil
}
