package node

import (
	"context"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/staging/kube"
)

// renewLease is the node's heartbeat. It shares nothing with the status, so a slow runtime cannot stop it.
func (n *Node) renewLease(ctx context.Context) {
	interval := time.Duration(n.Config.NodeLeaseDurationSeconds) * time.Second / 4
	var lease *coordinationv1.Lease
	for failures := 0; ; {
		call, cancel := context.WithTimeout(ctx, min(max(interval, 2*time.Second), callTimeout))
		var err error
		lease, err = n.renew(call, lease)
		cancel()
		wait := interval
		if err == nil {
			failures = 0
		} else if ctx.Err() == nil {
			if failures++; failures%30 == 1 {
				n.Log.Warn("cannot renew the node's lease; trying again", zap.Error(err))
			}
			lease, wait = nil, min(interval, time.Second)
		}
		if !sleep(ctx, wait, nil) {
			return
		}
	}
}

func (n *Node) renew(ctx context.Context, lease *coordinationv1.Lease) (_ *coordinationv1.Lease, err error) {
	leases, node := kube.For[coordinationv1.Lease](n.Conn).In(corev1.NamespaceNodeLease), n.Known()
	if lease == nil {
		if lease, err = leases.Get(ctx, node.Name); apierrors.IsNotFound(err) {
			lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: node.Name, Namespace: corev1.NamespaceNodeLease}}
		} else if err != nil {
			return nil, err
		}
	}
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = &node.Name, &n.Config.NodeLeaseDurationSeconds
	lease.Spec.RenewTime = ptr.To(metav1.NowMicro())
	if lease.ResourceVersion == "" {
		return leases.Create(ctx, lease)
	}
	return leases.Update(ctx, lease)
}
