// Package cluster reaches the members of an etcd cluster one by one, and says what state they are in.
//
// Every call goes to a member that the caller chose, and fails at once with the cause. etcd's usual client
// balances and retries, which hides both who answered and why nobody did.
package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net/url"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// A Cluster is not safe for concurrent use.
type Cluster struct {
	// Say tells the operator of a step.
	Say func(format string, args ...any)

	access Access
	tls    *tls.Config
	conns  map[string]*Conn
	known  []string // the members' client URLs, for when all the given endpoints are gone
	id     ID
}

// A Conn leads to one member.
type Conn struct {
	pb.KVClient
	pb.ClusterClient
	pb.MaintenanceClient
	URL string

	grpc *grpc.ClientConn
}

// Open checks the settings. It sends nothing yet.
func Open(access Access, say func(format string, args ...any)) (c *Cluster, err error) {
	if err := access.complete(); err != nil {
		return nil, err
	}
	c = &Cluster{Say: say, access: access, conns: map[string]*Conn{}}
	if c.tls, err = access.tls(); err != nil {
		return nil, err
	}
	for _, endpoint := range access.Endpoints {
		if _, err := c.conn(endpoint); err != nil {
			return nil, fmt.Errorf("--endpoints: %w", err)
		}
	}
	return c, nil
}

// Close ends all connections.
func (c *Cluster) Close() {
	for _, conn := range c.conns {
		conn.grpc.Close()
	}
}

func (c *Cluster) conn(endpoint string) (*Conn, error) {
	if conn := c.conns[endpoint]; conn != nil {
		return conn, nil
	}
	full := strings.TrimSpace(endpoint)
	if !strings.Contains(full, "://") && c.access.CACert+c.access.Cert == "" {
		full = "http://" + full
	} else if !strings.Contains(full, "://") {
		full = "https://" + full
	}
	parsed, err := url.Parse(full)
	if err != nil || parsed.Port() == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return nil, fmt.Errorf("%q is not a URL such as https://10.0.0.1:2379", endpoint)
	}
	security := insecure.NewCredentials()
	if parsed.Scheme == "https" {
		security = credentials.NewTLS(c.tls)
	}
	link, err := grpc.NewClient("passthrough:///"+parsed.Host, grpc.WithTransportCredentials(security), grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 30 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{MinConnectTimeout: c.access.dialTimeout,
			Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}}))
	if err != nil {
		return nil, err
	}
	c.conns[endpoint] = &Conn{pb.NewKVClient(link), pb.NewClusterClient(link), pb.NewMaintenanceClient(link), full, link}
	return c.conns[endpoint], nil
}

// Ask makes one call, such as member.Conn.Status, within the command timeout.
func Ask[In, Out any](ctx context.Context, c *Cluster, call func(context.Context, *In, ...grpc.CallOption) (*Out, error), in *In) (*Out, error) {
	return AskWithin(ctx, c.access.Timeout, call, in)
}

// AskWithin is Ask with a limit of the caller's.
func AskWithin[In, Out any](ctx context.Context, limit time.Duration, call func(context.Context, *In, ...grpc.CallOption) (*Out, error), in *In) (*Out, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	out, err := call(ctx, in)
	if status.Code(err) == codes.DeadlineExceeded {
		return nil, fmt.Errorf("no answer within %v", limit)
	}
	return out, Plain(err)
}

// A plainError is a gRPC error without the "rpc error: code = ..." around its cause.
type plainError struct{ error }

func (e plainError) Error() string { return status.Convert(e.error).Message() }
func (e plainError) Unwrap() error { return e.error }

// Plain makes an error of a call readable. errors.Is still finds etcd's rpctypes.ErrGRPC values in it.
func Plain(err error) error {
	if err == nil {
		return nil
	}
	return plainError{err}
}

// A finalError ends Until.
type finalError struct{ error }

// Final marks an error that waiting will not mend.
func Final(err error) error { return finalError{err} }

// Until surveys the cluster and calls step, again and again, until step returns nil or a Final error. After
// limit it gives up with the last error.
func (c *Cluster) Until(ctx context.Context, limit time.Duration, step func(*State) error) error {
	for deadline := time.Now().Add(limit); ; {
		state, err := c.Survey(ctx)
		if err == nil {
			err = step(state)
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if err == nil || time.Now().After(deadline) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("interrupted while waiting: %w", err)
		case <-time.After(250 * time.Millisecond):
		}
	}
}
