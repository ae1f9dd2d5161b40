package request

import (
	"context"
	"sync"
)

type connectionKey struct{}

// WithConnection returns the base context for the requests of a new connection.
func WithConnection(ctx context.Context) context.Context {
	return context.WithValue(ctx, connectionKey{}, new(sync.Map))
}

// Connection returns values that live as long as the request's connection, such as the outcome of
// verifying its client certificate. It is nil for a request that came over none.
func Connection(ctx context.Context) *sync.Map {
	values, _ := ctx.Value(connectionKey{}).(*sync.Map)
	return values
}
