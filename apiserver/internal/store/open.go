package store

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// Options say how to reach etcd.
type Options struct {
	Servers                   []string
	Prefix                    string
	CAFile, CertFile, KeyFile string
	CompactionInterval        time.Duration
}

// AddFlags registers upstream's flags for these options.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&o.Servers, "etcd-servers", nil, "URLs of the etcd members.")
	flags.StringVar(&o.Prefix, "etcd-prefix", "/registry", "Prefix of all keys in etcd.")
	flags.StringVar(&o.CAFile, "etcd-cafile", "", "CA certificate that etcd's serving certificates must chain to.")
	flags.StringVar(&o.CertFile, "etcd-certfile", "", "Client certificate for etcd.")
	flags.StringVar(&o.KeyFile, "etcd-keyfile", "", "Key of the client certificate for etcd.")
	flags.DurationVar(&o.CompactionInterval, "etcd-compaction-interval", 5*time.Minute,
		"How often to compact etcd, and how much history to keep at least. 0 never compacts.")
}

// Open connects in the background: etcd need not be up yet.
func Open(o Options, log *zap.Logger) (*Store, error) {
	if len(o.Servers) == 0 {
		return nil, errors.New("--etcd-servers is required")
	}
	const window = 4 << 20 // fixed, which also spares the pings by which gRPC would size it
	config := clientv3.Config{
		Endpoints:            o.Servers,
		DialKeepAliveTime:    10 * time.Second, // the least that gRPC allows
		DialKeepAliveTimeout: 5 * time.Second,
		Logger:               log.Named("etcd").WithOptions(zap.IncreaseLevel(zap.ErrorLevel)),
		DialOptions: []grpc.DialOption{
			grpc.WithStaticStreamWindowSize(window),
			grpc.WithStaticConnWindowSize(4 * window),
			// gRPC's own back-off grows to two minutes, which would prolong every outage.
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
				MinConnectTimeout: 5 * time.Second,
			}),
		},
	}
	if o.CAFile != "" || o.CertFile != "" || o.KeyFile != "" {
		// This reads the client certificate anew for each connection, so it may be renewed.
		tlsConfig, err := transport.TLSInfo{TrustedCAFile: o.CAFile, CertFile: o.CertFile, KeyFile: o.KeyFile}.ClientConfig()
		if err != nil {
			return nil, fmt.Errorf("reading --etcd-cafile %q, --etcd-certfile %q and --etcd-keyfile %q: %w", o.CAFile, o.CertFile, o.KeyFile, err)
		}
		config.TLS = tlsConfig
	}
	var client *clientv3.Client
	rotation, err := newRotation(&config)
	if err == nil {
		client, err = clientv3.New(config)
	}
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd at %s: %w", strings.Join(o.Servers, ","), err)
	}
	prefix := strings.TrimSuffix(path.Join("/", o.Prefix), "/") + "/"
	return &Store{client: client, rotation: rotation, prefix: prefix, log: log, leases: map[time.Duration]*sharedLease{}}, nil
}

// Run compacts etcd at an interval, unless that is 0, and closes the store when ctx ends.
func (s *Store) Run(ctx context.Context, compactionInterval time.Duration) {
	var steering sync.WaitGroup
	if s.rotation != nil {
		steering.Go(func() { s.rotation.run(ctx, s.client, s.log) })
	}
	s.compact(ctx, compactionInterval)
	<-ctx.Done()
	steering.Wait()
	_ = s.client.Close() // it reports only that its own context was cancelled
}
