// Package cri talks to the container runtime. It reads a pod's state back from the runtime's own
// records, which carry upstream's labels so that either kubelet can adopt the other's pods, and it
// says when that state has changed.
package cri

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Client is a connection to a runtime. It reconnects by itself.
type Client struct {
	runtimeapi.RuntimeServiceClient
	Images runtimeapi.ImageServiceClient

	// Name and Release identify the runtime, as in "containerd" and "2.4.2".
	Name, Release string
	// Timeout bounds every call that brings no deadline of its own, except image pulls.
	Timeout time.Duration
}

// Connect returns once the runtime answers, or ctx ends.
func Connect(ctx context.Context, log *zap.Logger, endpoint, imageEndpoint string, timeout time.Duration) (*Client, error) {
	conn, err := Dial(endpoint, timeout)
	if err != nil {
		return nil, err
	}
	imageConn := conn
	if imageEndpoint != "" && imageEndpoint != endpoint {
		if imageConn, err = Dial(imageEndpoint, timeout); err != nil {
			return nil, err
		}
	}
	c := &Client{
		RuntimeServiceClient: runtimeapi.NewRuntimeServiceClient(conn),
		Images:               runtimeapi.NewImageServiceClient(imageConn),
		Timeout:              timeout,
	}
	for attempt := 0; ; attempt++ {
		version, err := c.Version(ctx, &runtimeapi.VersionRequest{})
		if err == nil {
			c.Name, c.Release = version.RuntimeName, version.RuntimeVersion
			return c, nil
		}
		if status.Code(err) == codes.Unimplemented {
			return nil, fmt.Errorf("%s does not serve CRI v1; is the runtime's CRI plugin disabled? %w", endpoint, err)
		}
		if attempt%100 == 0 {
			log.Warn("waiting for the container runtime", zap.String("endpoint", endpoint), zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// Dial opens a gRPC connection to a Unix socket, named by path or by unix:// URL.
func Dial(endpoint string, timeout time.Duration) (*grpc.ClientConn, error) {
	path := strings.TrimPrefix(endpoint, "unix://")
	if !strings.HasPrefix(path, "/") {
		return nil, fmt.Errorf("endpoint %q must have the form unix:///path/to/socket", endpoint)
	}
	bounded := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if _, has := ctx.Deadline(); !has && method != runtimeapi.ImageService_PullImage_FullMethodName {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, timeout)
			defer cancel()
		}
		start := time.Now()
		err := invoke(ctx, method, req, reply, cc, opts...)
		measure(method, start, err)
		return err
	}
	return grpc.NewClient("unix://"+path,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithAuthority("localhost"),
		grpc.WithUnaryInterceptor(bounded),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}))
}

// IgnoreGone turns the runtime's "no such thing" into success.
func IgnoreGone(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// IsRefusal says whether the runtime will not do a thing in its present state. containerd will not remove a container
// whose task it has lost sight of, which happens when the caller of StartContainer dies at the wrong moment.
func IsRefusal(err error) bool { return status.Code(err) == codes.FailedPrecondition }

// Message is an error's text without gRPC's framing.
func Message(err error) string {
	return status.Convert(err).Message()
}

// IDOf returns the ID in a container's RUNTIME://ID, as pod statuses spell it.
func IDOf(uri string) string {
	_, id, _ := strings.Cut(uri, "://")
	return id
}
