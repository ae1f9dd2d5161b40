package store

import (
	"context"
	"net"
	"net/url"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

const (
	checkEvery = time.Second
	// A member is left out if it fails a read within checkPatience while another needs less than a third of that.
	// So a cluster that is slow as a whole, or electing a leader, keeps all of them.
	checkPatience = 3 * time.Second
)

// A rotation keeps requests from a member that is defragmenting or cut off from its leader. gRPC sees a
// sound connection to such a member, and would go on giving it its share.
type rotation struct{ members []*member }

type member struct {
	url, address string
	probe        *clientv3.Client
	// conn is the store's latest connection to it.
	mu   sync.Mutex
	conn net.Conn
}

// newRotation returns nil if there is no choice of members, or if they are not all reached over TCP.
// Otherwise it has config dial through the rotation.
func newRotation(config *clientv3.Config) (*rotation, error) {
	r := &rotation{}
	for _, server := range config.Endpoints {
		if parsed, _ := url.Parse(server); parsed != nil && (parsed.Scheme == "http" || parsed.Scheme == "https") {
			r.members = append(r.members, &member{url: server, address: parsed.Host})
		}
	}
	if len(r.members) < max(len(config.Endpoints), 2) {
		return nil, nil
	}
	for _, m := range r.members {
		alone := *config
		alone.Endpoints, alone.Logger = []string{m.url}, zap.NewNop()
		var err error
		if m.probe, err = clientv3.New(alone); err != nil {
			return nil, err
		}
	}
	config.DialOptions = append(slices.Clone(config.DialOptions), grpc.WithContextDialer(r.dial))
	return r, nil
}

func (r *rotation) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	for _, m := range r.members {
		if m.address == address && err == nil {
			m.mu.Lock()
			m.conn = conn
			m.mu.Unlock()
		}
	}
	return conn, err
}

// hangUp makes the reads and watches that wait for the member turn to another.
func (m *member) hangUp() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.conn != nil {
		_ = m.conn.Close() // gRPC may have closed it
	}
}

// check returns the members that answer a read which needs a leader, or nil if none does so promptly.
func (r *rotation) check(ctx context.Context) (answering []string) {
	ctx, cancel := context.WithTimeout(ctx, checkPatience)
	defer cancel()
	start, took := time.Now(), make([]time.Duration, len(r.members))
	var reads sync.WaitGroup
	for i, m := range r.members {
		reads.Go(func() {
			took[i] = checkPatience
			if _, err := m.probe.Get(ctx, "health", clientv3.WithCountOnly()); err == nil {
				took[i] = min(time.Since(start), checkPatience-1)
			}
		})
	}
	reads.Wait()
	for i, m := range r.members {
		if took[i] < checkPatience && slices.Min(took) < checkPatience/3 {
			answering = append(answering, m.url)
		}
	}
	return answering
}

// run steers the client until ctx ends.
func (r *rotation) run(ctx context.Context, client *clientv3.Client, log *zap.Logger) {
	all := client.Endpoints()
	for _, m := range r.members {
		defer m.probe.Close()
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkEvery):
		}
		wanted := r.check(ctx)
		if wanted == nil {
			wanted = all
		}
		if ctx.Err() != nil || slices.Equal(wanted, client.Endpoints()) {
			continue
		}
		log.Warn("changing the etcd members in use", zap.Strings("members", wanted), zap.Int("of", len(all)))
		client.SetEndpoints(wanted...)
		for _, m := range r.members {
			if !slices.Contains(wanted, m.url) {
				m.hangUp()
			}
		}
	}
}
