package upkeep

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"go.uber.org/zap"
)

// A dead server's lease lasts up to half a minute if etcd has to elect a leader, and until then a share of
// all pods' connections would go to it. So each server asks the others for a sign of life.
const (
	peerInterval = time.Second
	peerSilence  = 3 * time.Second
)

// The question carries nothing, and any answer will do.
var peerClient = &http.Client{Transport: &http.Transport{
	TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, IdleConnTimeout: time.Minute,
}}

// watchPeers ends the lease of a server that has answered and then falls silent. One that never
// answered may be behind a firewall, and is left alone. One that is alive after all lists itself again.
func (u *Upkeep) watchPeers(ctx context.Context) {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	watched := map[string]context.CancelFunc{}
	for {
		listed := u.listed.Load()
		for address, stop := range watched {
			if !slices.Contains(*listed, address) {
				stop()
				delete(watched, address)
			}
		}
		for _, address := range *listed {
			if watched[address] == nil && address != u.cluster.Address.String() {
				watching, stop := context.WithCancel(ctx)
				watched[address] = stop
				watchers.Go(func() { u.watchPeer(watching, address) })
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(peerInterval):
		}
	}
}

func (u *Upkeep) watchPeer(ctx context.Context, address string) {
	var heard time.Time
	for misses := 0; ; {
		// Time alone would not do: it may be this process that stood still.
		if u.answers(ctx, address) {
			heard, misses = time.Now(), 0
		} else if misses++; !heard.IsZero() && misses >= 2 && time.Since(heard) > peerSilence && ctx.Err() == nil && u.evict(ctx, address) == nil {
			u.log.Warn("Took a silent apiserver out of the kubernetes Service", zap.String("address", address))
			heard = time.Time{}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(peerInterval / 2):
		}
	}
}

func (u *Upkeep) answers(ctx context.Context, address string) bool {
	ctx, cancel := context.WithTimeout(ctx, peerSilence/2)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+net.JoinHostPort(address, strconv.Itoa(int(u.cluster.Port)))+"/livez", nil)
	if err != nil {
		return false
	}
	response, err := peerClient.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, io.LimitReader(response.Body, 4096)) // so that the connection is kept
	return true
}

func (u *Upkeep) evict(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, peerSilence)
	defer cancel()
	lease, _, err := u.registry.Store().Get(ctx, leasePrefix+address)
	if err == nil && lease.Revision != 0 {
		_, err = u.registry.Store().Delete(ctx, leasePrefix+address, lease.Revision)
	}
	if err != nil {
		return err
	}
	// With our own lease renewed, so that two servers that cannot hear each other leave one listed.
	return u.announce(ctx)
}
