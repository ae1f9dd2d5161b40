package health

import (
	"context"
	"net"
	"net/http"
	"time"

	"go.uber.org/zap"

	"kermo.dev/staging/serve"
)

// Serve answers on address until ctx ends; on an empty one it does nothing. Unless hardFail is set, a port that
// is taken, as by the daemon that this one replaces, is tried again: packets matter more than probes.
func Serve(ctx context.Context, log *zap.Logger, address string, handler http.Handler, hardFail bool) error {
	for address != "" {
		listener, err := net.Listen("tcp", address)
		if err == nil {
			return serve.HTTP(ctx, listener, handler)
		}
		if hardFail {
			return err
		}
		log.Warn("cannot listen; trying again", zap.Error(err))
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(5 * time.Second):
		}
	}
	return nil
}
