package doctor

import (
	"math"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"
)

const day = 24 * time.Hour

// known adds the certificates that the daemons tell of to those that were read from files.
func (s *Snapshot) known() []Certificate {
	all := slices.Clone(s.Certificates)
	for _, c := range s.measured(APIServer) {
		for _, sample := range c.After["kermo_certificate_expiration_timestamp_seconds"] {
			flag := sample.Labels["flag"]
			cert := Certificate{
				Name: sample.Labels["file"] + " on " + c.Node, Expires: unixTime(sample.Value),
				Lifetime:  seconds(c.After.Sum("kermo_certificate_lifetime_seconds", "flag", flag)),
				Authority: strings.Contains(flag, "ca-file") || strings.Contains(flag, "cafile") || strings.Contains(flag, "authority"),
			}
			if !slices.ContainsFunc(all, func(other Certificate) bool { return other.Name == cert.Name }) {
				all = append(all, cert)
			}
		}
	}
	return all
}

func (e *exam) certificates() {
	all := e.known()
	slices.SortStableFunc(all, func(a, b Certificate) int { return a.Expires.Compare(b.Expires) })
	stated := false
	for _, c := range all {
		next := "Run `kermoadm certs renew all` on that node."
		if c.Authority {
			next = "Replace the CA, and everything that it has signed."
		} else if c.Own {
			next = "Get a new kubeconfig. On a control-plane node, `kermoadm certs renew admin.conf` renews /etc/kubernetes/admin.conf."
		}
		if c.Problem != "" {
			e.find(Fault, "Certificate", "the certificate "+c.Name+" is unusable", "Restore the file and its key from a backup.", c.Problem)
			continue
		}
		left, until := c.Expires.Sub(e.Now), "it is valid until "+c.Expires.UTC().Format(time.RFC3339)
		// The limits shrink for a certificate that is meant to be short-lived.
		switch summary := "the certificate " + c.Name + " expires in " + duration.HumanDuration(left); {
		case left <= 0:
			e.find(Fault, "Certificate", "the certificate "+c.Name+" has expired", next, until)
		case left < min(7*day, c.Lifetime/50):
			e.find(Fault, "Certificate", summary, next, until)
		case left < min(30*day, c.Lifetime/10):
			e.find(Warning, "Certificate", summary, next, until)
		}
		if !stated && left > 0 {
			stated = true
			e.state("Certificates", "%d checked; the next expires in %s", len(all), duration.HumanDuration(left))
		}
	}
	for _, c := range e.measured(Kubelet) {
		e.kubeletCertificate(c, "client", "kubelet_certificate_manager_client_expiration_renew_errors")
		e.kubeletCertificate(c, "server", "kubelet_server_expiration_renew_errors")
	}
}

// kubeletCertificate reports one that is near its end although the kubelet has tried to renew it.
func (e *exam) kubeletCertificate(c *Component, role, failures string) {
	life := c.After["kubelet_certificate_manager_"+role+"_ttl_seconds"]
	if len(life) == 0 || math.IsInf(life[0].Value, 1) || seconds(life[0].Value) > 7*day || c.After.Sum(failures) == 0 {
		return
	}
	e.find(Warning, "Certificate", "the kubelet on "+c.Node+" has failed to renew its "+role+" certificate", "See `kubectl get csr`: a request may wait for approval, or for the signer.",
		"it is valid until "+e.Now.Add(seconds(life[0].Value)).UTC().Format(time.RFC3339))
}
