package csr

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

type approver struct {
	nodes         cache.Of[*corev1.Node]
	serviceRanges []netip.Prefix
}

// SetupApprover makes c the approver of kubelets' requests. What it does not approve stays pending, for a person to decide.
func SetupApprover(c *loop.Controller, serviceRanges []netip.Prefix) {
	a := approver{loop.Read[*corev1.Node](c), serviceRanges}
	requests := loop.For(c, a.plan)
	a.nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || !slices.Equal(before.Status.Addresses, after.Status.Addresses) {
			loop.EnqueueAll(c, requests.Filter("", func(r *request) bool { return len(r.Status.Conditions) == 0 }))
		}
	})
}

func (a approver) plan(p *loop.Plan, r *request) {
	serving := r.Spec.SignerName == certificatesv1.KubeletServingSignerName
	if closed(r) || condition(r, certificatesv1.CertificateApproved) != nil || !serving && r.Spec.SignerName != certificatesv1.KubeAPIServerClientKubeletSignerName {
		return
	}
	asked, err := parse(r)
	if err == nil && serving {
		err = a.checkServing(r, asked)
	}
	if err != nil {
		p.Warn("NotApproved", "Left for an administrator to decide: %v", err)
		return
	}
	if !serving && !entitled(p, r, asked) {
		return
	}
	if serving && p.Refused != nil && apierrors.IsForbidden(p.Refused.Err) {
		p.Fail(errors.New("serving certificates are not approved without the ClusterRole kermo:controller:certificate-controller"))
	}
	p.Update(r, withCondition(p, r, certificatesv1.CertificateApproved, "AutoApproved", "The kubelet is entitled to this certificate."), "approval")
}

// entitled asks whether the requester may have a node's client certificate: for itself, or for any node.
func entitled(p *loop.Plan, r *request, asked *x509.CertificateRequest) bool {
	rights := []string{"nodeclient"}
	if r.Spec.Username == asked.Subject.CommonName {
		rights = []string{"selfnodeclient", "nodeclient"}
	}
	extra := map[string]authorizationv1.ExtraValue{}
	for key, values := range r.Spec.Extra {
		extra[key] = authorizationv1.ExtraValue(values)
	}
	ctx, server := p.Live()
	for _, right := range rights {
		allowed, err := server.Allowed(ctx, authorizationv1.SubjectAccessReviewSpec{
			User: r.Spec.Username, UID: r.Spec.UID, Groups: r.Spec.Groups, Extra: extra,
			ResourceAttributes: &authorizationv1.ResourceAttributes{
				Verb: "create", Group: certificatesv1.GroupName, Version: "*", Resource: "certificatesigningrequests", Subresource: right,
			},
		})
		if err != nil {
			p.Fail(fmt.Errorf("checking the rights of %s: %w", r.Spec.Username, err))
		}
		if allowed || err != nil {
			return allowed
		}
	}
	p.Warn("NotApproved", "%s may not create certificatesigningrequests/%s", r.Spec.Username, rights[0])
	p.After(min(max(p.Now.Sub(r.CreationTimestamp.Time), time.Second), 5*time.Minute)) // the binding may be on its way
	return false
}

// checkServing allows a node a certificate for its own names only. A kubelet writes its Node's addresses
// itself, so being listed there is not enough: with the cluster's CA it could pose as the apiserver or another node.
func (a approver) checkServing(r *request, asked *x509.CertificateRequest) error {
	if r.Spec.Username != asked.Subject.CommonName || !slices.Contains(r.Spec.Groups, nodesGroup) {
		return fmt.Errorf("%s asks for the certificate of %s", r.Spec.Username, asked.Subject.CommonName)
	}
	node := a.nodes.Get("", strings.TrimPrefix(r.Spec.Username, nodePrefix))
	if node == nil {
		return fmt.Errorf("%s has no Node yet", r.Spec.Username)
	}
	host, _, _ := strings.Cut(node.Name, ".")
	names := slices.Clone(asked.DNSNames)
	for _, name := range names {
		first, _, _ := strings.Cut(strings.ToLower(name), ".")
		if first != host || first == "kubernetes" || first == "localhost" || strings.Contains(strings.ToLower(name)+".", ".svc.") {
			return fmt.Errorf("%s is not a name of the host %s", name, host)
		}
	}
	for _, ip := range asked.IPAddresses {
		addr, _ := netip.AddrFromSlice(ip)
		if addr = addr.Unmap(); !addr.IsGlobalUnicast() || slices.ContainsFunc(a.serviceRanges, func(r netip.Prefix) bool { return r.Contains(addr) }) {
			return fmt.Errorf("%s cannot be the address of a node", addr)
		}
		names = append(names, addr.String())
	}
	for _, name := range names {
		if !answersTo(node, name) {
			return fmt.Errorf("%s is not among the addresses of node %s", name, node.Name)
		}
		if others := a.nodes.Filter("", func(other *corev1.Node) bool { return other.Name != node.Name && answersTo(other, name) }); len(others) > 0 {
			return fmt.Errorf("%s is also an address of node %s", name, others[0].Name)
		}
	}
	return nil
}

func answersTo(node *corev1.Node, name string) bool {
	return strings.EqualFold(node.Name, name) || slices.ContainsFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool {
		addr, err := netip.ParseAddr(a.Address)
		return strings.EqualFold(a.Address, name) || err == nil && addr.Unmap().String() == name
	})
}
