package faults

import (
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"kermo.dev/test/internal/harness"
)

// This is the short run: processes only, where `make test-faults` has whole hosts.
func TestThreeAPIServersLoseNothingWhileTheyAndEtcdAreKilledAndFrozen(t *testing.T) {
	t.Parallel()
	cluster := harness.Start(t)
	victims, servers := []*harness.Process{cluster.Etcd.Process}, []server(nil)
	for _, s := range []*harness.APIServer{cluster.APIServer, cluster.StartAPIServer(t, harness.Default), cluster.StartAPIServer(t, harness.Default)} {
		victims, servers = append(victims, s.Process), append(servers, serverAt(t, s.Config()))
	}
	// A write that etcd has not synced dies with it, and only this test would be to blame.
	cluster.Etcd.SetFlags(harness.NoFsync + "=false")
	cluster.Etcd.Restart(t)
	truth := openLedger(t, clientv3.Config{Endpoints: []string{cluster.Etcd.URL}, TLS: cluster.EtcdTLS(t)})
	clients, random := startClients(t, servers, "default", 1, 5*time.Millisecond), rand.New(rand.NewPCG(1, 0))
	for _, n := range random.Perm(2 * len(victims)) {
		clients.awaitRequests(t, 150)
		if victim := victims[n/2]; n%2 == 0 {
			victim.Kill()
			victim.Start(t)
		} else {
			victim.Signal(syscall.SIGSTOP)
			time.Sleep(time.Duration(random.IntN(1500)) * time.Millisecond) // the fault's length
			victim.Signal(syscall.SIGCONT)
		}
	}
	clients.finish(t)
	h := newHistory(clients, truth.catchUp(t))
	t.Log(h)
	report(t, h.violations())
}
