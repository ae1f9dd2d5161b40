// Package servicecidr marks ServiceCIDRs as ready, and keeps a deleted one for as long as a Service's address depends on it.
package servicecidr

import (
	"net/netip"
	"slices"
	"time"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

const (
	finalizer = "networking.k8s.io/service-cidr-finalizer"
	// settle lets every apiserver learn of the deletion, and so stop giving out addresses from the range.
	settle = 10 * time.Second
)

type controller struct {
	ranges    cache.Of[*networkingv1.ServiceCIDR]
	addresses cache.Of[*networkingv1.IPAddress]
}

// Setup makes c the controller of ServiceCIDRs.
func Setup(c *loop.Controller) {
	ctl := &controller{addresses: loop.Read[*networkingv1.IPAddress](c)}
	ctl.ranges = loop.For(c, ctl.plan)
	wake := func() {
		loop.EnqueueAll(c, ctl.ranges.Filter("", func(r *networkingv1.ServiceCIDR) bool { return r.DeletionTimestamp != nil }))
	}
	ctl.ranges.OnChange(func(_, _ *networkingv1.ServiceCIDR) { wake() })
	ctl.addresses.OnChange(func(_, _ *networkingv1.IPAddress) { wake() })
}

func (c *controller) plan(p *loop.Plan, r *networkingv1.ServiceCIDR) {
	ready := metav1.Condition{Type: networkingv1.ServiceCIDRConditionReady, Status: metav1.ConditionTrue, Message: "Services get addresses from this range."}
	if r.DeletionTimestamp == nil && !slices.Contains(r.Finalizers, finalizer) {
		p.Patch(r, loop.WithFinalizer(r, finalizer, true))
		return
	}
	if r.DeletionTimestamp != nil {
		address := c.dependent(r)
		if address == "" {
			if p.Due(r.DeletionTimestamp.Add(settle)) && p.CaughtUp(c.addresses.Store, "") && c.dependent(r) == "" {
				p.Patch(r, loop.WithFinalizer(r, finalizer, false))
			}
			return
		}
		ready.Status, ready.Reason = metav1.ConditionFalse, networkingv1.ServiceCIDRReasonTerminating
		ready.Message = "The address " + address + " is in use, and no other range holds it."
	}
	if old := meta.FindStatusCondition(r.Status.Conditions, ready.Type); old == nil || old.Status != ready.Status {
		next := r.DeepCopy()
		ready.LastTransitionTime = p.Time()
		meta.SetStatusCondition(&next.Status.Conditions, ready)
		p.Status(r, next)
	}
}

// dependent returns an allocated address that only this range holds, or "".
func (c *controller) dependent(r *networkingv1.ServiceCIDR) string {
	staying := c.ranges.Filter("", func(other *networkingv1.ServiceCIDR) bool { return other.DeletionTimestamp == nil })
	for _, address := range c.addresses.All() {
		ip, err := netip.ParseAddr(address.Name)
		holds := func(r *networkingv1.ServiceCIDR) bool {
			return slices.ContainsFunc(r.Spec.CIDRs, func(cidr string) bool {
				prefix, err := netip.ParsePrefix(cidr)
				return err == nil && prefix.Contains(ip)
			})
		}
		if err == nil && holds(r) && !slices.ContainsFunc(staying, holds) {
			return address.Name
		}
	}
	return ""
}
