package encryption

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/util/cache"
	kmsapi "k8s.io/kms/apis/v2"
)

// A plugin that a reload has dropped stays connected this long, for the requests under way.
const retireAfter = time.Minute

type kmsAddress struct {
	name, endpoint string
	timeout        time.Duration
}

// kmsPool keeps each plugin's connection and seeds across reloads. Only one load at a time uses it.
type kmsPool struct {
	ctx     context.Context
	log     *zap.Logger
	plugins map[kmsAddress]*kms
}

func (p *kmsPool) connect(address kmsAddress) (*kms, error) {
	if plugin := p.plugins[address]; plugin != nil {
		return plugin, nil
	}
	endpoint, err := url.Parse(address.endpoint)
	if err != nil || endpoint.Scheme != "unix" {
		return nil, fmt.Errorf("the endpoint of the KMS plugin %q must begin with unix://", address.name)
	}
	socket := endpoint.Path
	if strings.HasPrefix(socket, "/@") { // abstract
		socket = socket[1:]
	}
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}, MinConnectTimeout: address.timeout}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}),
	)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(p.ctx)
	plugin := &kms{kmsAddress: address, client: kmsapi.NewKeyManagementServiceClient(conn), stop: stop, known: cache.NewExpiring()}
	p.plugins[address] = plugin
	go func() {
		defer conn.Close()
		plugin.run(ctx, p.log)
	}()
	return plugin, nil
}

func (p *kmsPool) keepOnly(rules []rule) {
	used := pluginsOf(rules)
	for address, plugin := range p.plugins {
		if !used[plugin] {
			delete(p.plugins, address)
			time.AfterFunc(retireAfter, plugin.stop)
		}
	}
}

func pluginsOf(rules []rule) map[*kms]bool {
	plugins := map[*kms]bool{}
	for _, r := range rules {
		for _, p := range r.providers {
			if plugin, ok := p.Transformer.(*kms); ok {
				plugins[plugin] = true
			}
		}
	}
	return plugins
}
