package doctor

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"

	"kermo.dev/bootstrap/internal/why"
)

func (s *Snapshot) onSilentNode(c *Component) bool {
	node := s.Nodes.Get("", c.Node)
	return node != nil && (why.Silent(node) || c.After == nil && c.Down+c.Unseen != "" && s.justLost(node.Name) != nil)
}

// justLost returns the evidence that a node is gone, in the minute before its status says so: its
// heartbeats have stopped, and its kubelet cannot be reached either.
func (s *Snapshot) justLost(node string) []string {
	for _, c := range s.Components {
		if c.Kind != Kubelet || c.Node != node || c.Down+c.Unseen == "" {
			continue
		}
		// A kubelet renews its lease four times in its duration.
		if lease := s.Leases.Get(corev1.NamespaceNodeLease, node); lease != nil && lease.Spec.RenewTime != nil &&
			s.Now.Sub(lease.Spec.RenewTime.Time) > time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 40))*time.Second/2 {
			return []string{"its last heartbeat was " + s.Ago(lease.Spec.RenewTime.Time), "it cannot be reached: " + cmp.Or(c.Down, c.Unseen)}
		}
	}
	return nil
}

func (s *Snapshot) podOf(c *Component) *corev1.Pod { return s.Pods.Get(metav1.NamespaceSystem, c.Pod) }

// up goes by the daemon's own answer where there is one, since a pod's status lags.
func (s *Snapshot) up(c *Component) bool {
	if c.Absent != "" || c.Down != "" || len(c.Failing) > 0 || s.onSilentNode(c) {
		return false
	}
	if c.Kind == Etcd && c.After != nil {
		return c.After.Sum("etcd_server_has_leader") == 1
	}
	return c.After != nil || s.podOf(c) == nil || why.Ready(s.podOf(c))
}

func (e *exam) components() {
	var unseen []string
	for _, kind := range append(slices.Clone(ControlPlane), Kubelet, Proxy, Netd) {
		row := Row{Kind: kind}
		for _, c := range e.all(kind) {
			row.Total++
			release := cmp.Or(c.After.label("etcd_server_version", "server_version"), c.After.label("kubernetes_build_info", "git_version"))
			if node := e.Nodes.Get("", c.Node); kind == Kubelet && node != nil {
				release = node.Status.NodeInfo.KubeletVersion
			}
			if release != "" && !slices.Contains(row.Versions, release) {
				row.Versions = append(row.Versions, release)
			}
			if c.After.Sum("etcd_server_is_leader")+c.After.Sum("kermo_etcd_ops_acting") > 0 {
				row.Leader = c.Node
			}
			if !e.up(c) {
				e.down(c)
				continue
			}
			if row.Up++; c.Unseen != "" {
				unseen = append(unseen, fmt.Sprintf("%s: %s", c, c.Unseen))
			}
		}
		if e.APIError == nil && (kind == Scheduler || kind == ControllerManager) {
			row.Leader, _ = e.Leader(kind)
		}
		if row.Total > 0 || row.Leader != "" {
			e.report.Components = append(e.report.Components, row)
		}
	}
	if len(unseen) > 0 {
		e.find(Warning, "Unseen", fmt.Sprintf("the metrics of %d components could not be read, so they were not checked", len(unseen)),
			"Run doctor as an administrator. A daemon must listen on 127.0.0.1, and the apiserver must reach its kubelet.", unseen[:min(len(unseen), 3)]...)
	}
}

// down reports a component, unless the finding about its node or about etcd says it all.
func (e *exam) down(c *Component) {
	if e.onSilentNode(c) || c.Kind == Kubelet && e.APIError != nil || c.Kind == Etcd && c.After != nil {
		return
	}
	evidence := slices.Concat([]string{c.Down}, c.Failing)
	next := fmt.Sprintf("Read its log: on %s, in /var/log/pods/kube-system_%s-*.", c.Node, c.Kind)
	if c.Kind == Kubelet {
		next = "Check that the apiserver can reach its port 10250, and run `kermoadm doctor` on that host."
	}
	if pod := e.podOf(c); pod != nil {
		_, causes := e.Pod(pod)
		for _, cause := range causes {
			evidence = append(append(evidence, cause.Summary), cause.Evidence...)
			next = cause.Next
		}
	}
	for _, line := range c.Log {
		evidence = append(evidence, "log: "+line)
	}
	switch {
	case c.Absent != "":
		e.find(Fault, "ComponentMissing", c.String()+" is missing",
			fmt.Sprintf("Restore /etc/kubernetes/manifests/%s.yaml on %s. If it is there, the kubelet's log says what is wrong with it.", c.Kind, c.Node), c.Absent)
	case len(c.Failing) > 0:
		e.find(Fault, "ComponentUnready", c.String()+" is not ready", "Mend what the failing check names.", evidence...)
	default:
		e.find(Fault, "ComponentDown", c.String()+" is down", next, evidence...)
	}
}

// hostKubelet comes before the components: without the kubelet and the runtime, none of them is started again.
func (e *exam) hostKubelet() {
	if e.APIError == nil {
		return
	}
	for _, c := range e.all(Kubelet) {
		if c.Down != "" {
			e.find(Fault, "ComponentDown", c.String()+" is down", "See `systemctl status kermo-kubelet containerd`, and their logs.", c.Down)
		} else if len(c.Failing) > 0 {
			e.find(Fault, "ComponentUnready", c.String()+" is not ready", "See `systemctl status containerd`, and its log.", c.Failing...)
		}
	}
}

func (e *exam) unreachable() {
	err := e.APIError
	if err == nil {
		return
	}
	reason, summary, next := "APIDown", "the API at "+e.Server+" does not answer", "Check the way there, and any balancer on it."
	_, foreign := errors.AsType[x509.UnknownAuthorityError](err)
	_, misnamed := errors.AsType[x509.HostnameError](err)
	invalid, _ := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case e.Server == "":
		summary, next = "the API cannot be asked", "Give --kubeconfig, or set KUBECONFIG."
	case apierrors.IsUnauthorized(err):
		reason, summary, next = "Credentials", "the API does not accept your credentials", "They have expired, were revoked or are another cluster's: get a new kubeconfig."
	case apierrors.IsForbidden(err):
		reason, summary, next = "Credentials", "you may not list nodes", "Run doctor as an administrator."
	case foreign:
		reason, summary, next = "Credentials", "the API's certificate is not from the CA in your kubeconfig", "Use that cluster's own kubeconfig."
	case misnamed:
		reason, summary, next = "Certificate", "the API's certificate lacks the name in your kubeconfig", "Use a name that it has, or add this one to apiServer.certSANs."
	case invalid.Cert != nil && invalid.Reason == x509.Expired:
		reason, summary, next = "Certificate", "the API's certificate has expired, or a clock is wrong", "Check the clocks, then run `kermoadm certs renew all` on each control-plane node."
	case errors.Is(err, syscall.ECONNREFUSED):
		summary, next = "nothing listens at "+e.Server, "Start the apiserver."
	case apierrors.ReasonForError(err) != metav1.StatusReasonUnknown:
		summary, next = "the API at "+e.Server+" answers, but cannot read its data", "Check etcd: `kermo-etcd-ops status` on a control-plane node."
	}
	if reason == "APIDown" && len(e.report.Findings) > 0 {
		next = "Mend the findings above first."
	} else if reason == "APIDown" && len(e.all(Etcd)) == 0 {
		next += " On a control-plane node, `sudo kermoadm doctor` needs no API to check that node's daemons and certificates."
	}
	e.find(Fault, reason, summary, next, err.Error())
}

func (e *exam) leaders() {
	for _, daemon := range [][2]string{{ControllerManager, "workloads are not kept at their size"}, {Scheduler, "new pods get no node"}} {
		kind := daemon[0]
		_, problem := e.Leader(kind)
		// One that runs with --leader-elect=false has no such metric.
		unelected := slices.ContainsFunc(e.measured(kind), func(c *Component) bool { return c.After["leader_election_master_status"] == nil })
		if problem != "" && !unelected {
			e.find(Fault, "NoLeader", fmt.Sprintf("no %s leads, so %s", kind, daemon[1]), "Start it on a control-plane node, or read in its log why it cannot take the lease.", problem)
		}
	}
}

func (e *exam) nodes() {
	if e.APIError != nil {
		return
	}
	var unready []string
	lost := map[string][]string{}
	for _, c := range e.all(Kubelet) {
		if c.Down+c.Unseen != "" {
			lost[c.Node] = e.justLost(c.Node)
		}
	}
	for _, node := range e.Nodes {
		if evidence := lost[node.Name]; evidence != nil && !why.Silent(node) {
			unready = append(unready, node.Name)
			e.adopt(Fault, why.Stopped(node.Name, evidence...)...)
			continue
		}
		if !why.NodeReady(node) {
			unready = append(unready, node.Name)
		}
		_, causes := e.Node(node)
		for _, c := range causes {
			if why.NodeReady(node) || e.Now.Sub(node.CreationTimestamp.Time) < e.Patience {
				e.adopt(Warning, c)
			} else {
				e.adopt(Fault, c)
			}
		}
	}
	e.state("Nodes", "%d of %d ready%s", len(e.Nodes)-len(unready), len(e.Nodes), listed("; not ", unready))
}

func listed(lead string, names []string) string {
	if len(names) == 0 {
		return ""
	}
	return lead + why.Some(names)
}

// skew applies Kubernetes' rule: nothing is newer than an apiserver, nor a node more than three releases older.
func (e *exam) skew() {
	var oldest *version.Version
	for _, c := range e.measured(APIServer) {
		if v, err := version.ParseGeneric(c.After.label("kubernetes_build_info", "git_version")); err == nil && (oldest == nil || v.LessThan(oldest)) {
			oldest = v
		}
	}
	var outside []string
	for _, c := range e.Components {
		release, behind := c.After.label("kubernetes_build_info", "git_version"), uint(1)
		if c.Kind == Kubelet || c.Kind == Proxy {
			behind = 3
		}
		if v, err := version.ParseGeneric(release); err == nil && oldest != nil && c.Kind != APIServer && !strings.HasPrefix(c.Kind, "kermo-") &&
			(v.Minor() > oldest.Minor() || v.Minor()+behind < oldest.Minor()) {
			outside = append(outside, fmt.Sprintf("%s is %s", c, release))
		}
	}
	if len(outside) > 0 {
		e.find(Warning, "VersionSkew", "some versions are too far from the apiserver's "+oldest.String(), "Upgrade the apiservers first, and then the rest.", why.Some(outside))
	}
}
