// Package leader elects one active copy of a daemon on a Lease. It follows upstream's protocol, so
// a Kermo daemon and its upstream twin can stand for the same Lease.
//
// A leader stops working RenewDeadline after it sent its last successful renewal. The others wait
// for the longer LeaseDuration after they saw it. Each measures on its own clock, so clocks need
// not agree. A write that a leader sent in time can still land after the next has started: see Term.
package leader

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"kermo.dev/staging/kube"
)

// ErrLost is what Run returns when the lease could not be kept.
var ErrLost = errors.New("lost the leader lease")

// ErrUnfinished is for work to return when writes of its own may still land. The lease is then left
// to expire instead of being released, which gives them time, and tells the next leader: see Term.
var ErrUnfinished = errors.New("stopped before the outcome of every write was known")

// Status is 1 for each lease that this process holds. Register it with the daemon's metrics.
var Status = prometheus.NewGaugeVec(prometheus.GaugeOpts{
	Name: "leader_election_master_status",
	Help: "1 if this process holds the named lease, else 0.",
}, []string{"name"})

// Options are upstream's --leader-elect flags.
type Options struct {
	Enabled                                   bool
	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
	ResourceLock, Namespace, Name             string
}

// Defaults returns upstream's settings for a lease such as "kube-scheduler".
func Defaults(name string) Options {
	return Options{
		Enabled: true, LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second,
		ResourceLock: "leases", Namespace: metav1.NamespaceSystem, Name: name,
	}
}

// AddFlags declares the flags, with the present values as their defaults.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.BoolVar(&o.Enabled, "leader-elect", o.Enabled, "work only while holding a lease, so that several copies can run")
	fs.DurationVar(&o.LeaseDuration, "leader-elect-lease-duration", o.LeaseDuration, "how long the others wait for a silent leader")
	fs.DurationVar(&o.RenewDeadline, "leader-elect-renew-deadline", o.RenewDeadline, "how long a leader works on without a renewal")
	fs.DurationVar(&o.RetryPeriod, "leader-elect-retry-period", o.RetryPeriod, "time between attempts to take or renew the lease")
	fs.StringVar(&o.ResourceLock, "leader-elect-resource-lock", o.ResourceLock, "kind of lock; only leases")
	fs.StringVar(&o.Namespace, "leader-elect-resource-namespace", o.Namespace, "namespace of the lease")
	fs.StringVar(&o.Name, "leader-elect-resource-name", o.Name, "name of the lease")
}

// Validate refuses settings under which two leaders could work at once. Run calls it.
func (o Options) Validate() error {
	switch {
	case !o.Enabled:
		return nil
	case o.ResourceLock != "leases":
		return fmt.Errorf("the leader election's resource lock is %q, but must be leases", o.ResourceLock)
	case o.Name == "" || o.Namespace == "":
		return errors.New("the leader election's lease needs a name and a namespace")
	case o.RetryPeriod <= 0 || o.RenewDeadline <= o.RetryPeriod || o.LeaseDuration <= o.RenewDeadline:
		return fmt.Errorf("leader election needs 0 < retry period (%s) < renew deadline (%s) < lease duration (%s)", o.RetryPeriod, o.RenewDeadline, o.LeaseDuration)
	}
	return nil
}

// Run waits for the lease and then calls work, whose context ends with ctx or as soon as the lease
// is lost. It returns after work has: ErrLost, or else work's result, having released the lease.
// After ErrLost it may be called again. Give it a Conn of its own, without a rate limit: it
// closes the connections of that Conn when they go silent.
func Run(ctx context.Context, conn *kube.Conn, o Options, work func(context.Context) error) error {
	if err := o.Validate(); err != nil {
		return err
	}
	if !o.Enabled {
		return work(ctx)
	}
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	c := &candidate{
		Options: o, conn: conn, identity: host + "_" + string(uuid.NewUUID()),
		leases: kube.For[coordinationv1.Lease](conn).In(o.Namespace),
		log:    zap.L().With(zap.String("lease", o.Namespace+"/"+o.Name)),
	}
	Status.WithLabelValues(o.Name).Set(0)
	if err := c.acquire(ctx); err != nil {
		return err
	}
	c.log.Info("became the leader", zap.String("identity", c.identity))
	Status.WithLabelValues(o.Name).Set(1)
	defer Status.WithLabelValues(o.Name).Set(0)

	held, lose := context.WithCancel(context.WithoutCancel(ctx))
	defer lose()
	workCtx, stopWork := context.WithCancel(context.WithValue(ctx, termKey{}, Term{held, c.usurped, &c.validUntil}))
	defer stopWork()
	// Renewals go on while work winds down after ctx has ended.
	holdCtx, stopHolding := context.WithCancel(context.WithoutCancel(ctx))
	lost := make(chan error, 1)
	go func() {
		lost <- c.hold(holdCtx)
		lose()
		stopWork()
	}()
	err = work(workCtx)
	stopHolding()
	if cause := <-lost; cause != nil {
		return fmt.Errorf("%w %s/%s: %w", ErrLost, o.Namespace, o.Name, cause)
	}
	if !errors.Is(err, ErrUnfinished) {
		c.release(context.WithoutCancel(ctx))
	}
	return err
}

// Serve is Run for a daemon that stands by after a lost lease, as in every restore of etcd, where an exit and its
// back-off would hold up the recovery. work is called once a term, and must start from nothing.
func Serve(ctx context.Context, conn *kube.Conn, o Options, work func(context.Context) error) error {
	for {
		switch err := Run(ctx, conn, o, work); {
		case errors.Is(err, ErrLost):
			zap.L().Warn("stopped working; standing by", zap.Error(err))
		case errors.Is(err, ErrUnfinished):
			zap.L().Warn("leaving the lease to expire", zap.Error(err))
			return nil
		default:
			return err
		}
	}
}

var errHeld = errors.New("another holds it")

type candidate struct {
	Options
	conn     *kube.Conn
	identity string
	leases   kube.Client[coordinationv1.Lease]
	log      *zap.Logger

	seen       *coordinationv1.Lease
	seenAt     time.Time                 // when seen's holder or renewal time last changed
	usurped    bool                      // the last other holder that was seen did not release the lease
	validUntil atomic.Pointer[time.Time] // RenewDeadline after the last successful claim was sent
}

// attempt gives try a third of RenewDeadline, so that a server that has gone silent leaves time for
// two more attempts, each on a new connection.
func (c *candidate) attempt(ctx context.Context, try func(context.Context) error) (timedOut bool, err error) {
	limited, cancel := context.WithTimeout(ctx, c.RenewDeadline/3)
	defer cancel()
	err = try(limited)
	if timedOut = err != nil && errors.Is(limited.Err(), context.DeadlineExceeded); timedOut {
		c.conn.Reconnect()
	}
	return timedOut, err
}

func (c *candidate) acquire(ctx context.Context) error {
	for reported := ""; ; {
		_, err := c.attempt(ctx, c.claim)
		if err == nil {
			return nil
		}
		if err.Error() != reported {
			reported = err.Error()
			c.log.Info("waiting for the lease", zap.String("because", reported))
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait.Jitter(c.RetryPeriod/2, 1)):
		}
	}
}

// hold renews the lease until ctx ends, and returns why if it loses it first.
func (c *candidate) hold(ctx context.Context) error {
	for pause := c.RetryPeriod; ; {
		deadline := *c.validUntil.Load()
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(min(pause, time.Until(deadline))):
		}
		inTime, cancel := context.WithDeadline(ctx, deadline)
		timedOut, err := c.attempt(inTime, c.renew)
		cancel()
		if pause = c.RetryPeriod; timedOut {
			pause = 0
		}
		switch {
		case err == nil, ctx.Err() != nil:
		case errors.Is(err, errHeld), !time.Now().Before(deadline):
			return err
		default:
			c.log.Warn("cannot renew the lease; retrying", zap.Error(err))
		}
	}
}

func (c *candidate) renew(ctx context.Context) error {
	err := c.write(ctx)
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return c.claim(ctx)
	}
	return err
}

// claim reads the lease, and takes it if it is ours, free or expired.
func (c *candidate) claim(ctx context.Context) error {
	lease, err := c.leases.Get(ctx, c.Name)
	if apierrors.IsNotFound(err) {
		// A holder that we saw may work on until it notices that its lease was deleted.
		if err := c.heldByAnother(); err != nil {
			return err
		}
		c.seen = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: c.Name}}
		return c.write(ctx)
	} else if err != nil {
		return err
	}
	if c.seen == nil || holder(c.seen) != holder(lease) || !c.seen.Spec.RenewTime.Equal(lease.Spec.RenewTime) {
		c.seenAt = time.Now()
	}
	if c.seen = lease; holder(lease) != c.identity {
		c.usurped = holder(lease) != ""
	}
	if err := c.heldByAnother(); err != nil {
		return err
	}
	return c.write(ctx)
}

func (c *candidate) heldByAnother() error {
	if c.seen == nil || holder(c.seen) == "" || holder(c.seen) == c.identity ||
		time.Since(c.seenAt) > time.Duration(ptr.Deref(c.seen.Spec.LeaseDurationSeconds, 0))*time.Second {
		return nil
	}
	return fmt.Errorf("%w: %s", errHeld, holder(c.seen))
}

// write puts our name and the time on the lease as last seen.
func (c *candidate) write(ctx context.Context) (err error) {
	lease, now := c.seen.DeepCopy(), metav1.NowMicro()
	if holder(lease) != c.identity {
		lease.Spec.HolderIdentity, lease.Spec.AcquireTime = &c.identity, &now
		lease.Spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, -1) + 1)
	}
	lease.Spec.RenewTime = &now
	lease.Spec.LeaseDurationSeconds = new(int32((c.LeaseDuration + time.Second - 1) / time.Second))
	if lease.ResourceVersion == "" {
		lease, err = c.leases.Create(ctx, lease)
	} else {
		lease, err = c.leases.Update(ctx, lease)
	}
	if err == nil {
		c.seen = lease
		c.validUntil.Store(new(now.Add(c.RenewDeadline)))
	}
	return err
}

func (c *candidate) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, c.RetryPeriod)
	defer cancel()
	lease, err := c.leases.Get(ctx, c.Name)
	if err == nil && holder(lease) == c.identity {
		lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = new(""), new(int32(1))
		_, err = c.leases.Update(ctx, lease)
	}
	if err != nil {
		c.log.Warn("cannot release the lease; the next leader waits until it expires", zap.Error(err))
	}
}

func holder(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }
