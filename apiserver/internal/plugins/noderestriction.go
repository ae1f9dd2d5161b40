package plugins

import (
	"context"
	"maps"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	kubeletapis "k8s.io/kubelet/pkg/apis"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/podrefs"
	"kermo.dev/apiserver/internal/rest"
)

// nodeRestriction confines a kubelet's writes to its own node and that node's pods.
func nodeRestriction(env *environment) (admission.Plugin, error) {
	// A mutator, so that it judges what the node sent and not what later plugins made of it.
	return admission.Plugin{Mutate: func(ctx context.Context, r *admission.Request) error {
		name, isNode := authz.NodeName(r.User)
		if !isNode {
			return nil
		}
		if name == "" {
			return forbidden(r, "the user %q names no node", r.User.GetName())
		}
		return nodeWrite{env, r, name}.check(ctx)
	}}, nil
}

// A nodeWrite is a request that a node makes.
type nodeWrite struct {
	*environment
	*admission.Request
	node string
}

func (w nodeWrite) refuse(format string, args ...any) error {
	return forbidden(w.Request, "node %q "+format, append([]any{w.node}, args...)...)
}

func (w nodeWrite) check(ctx context.Context) error {
	switch w.Resource.GroupResource().String() {
	case "pods":
		return w.checkPod(ctx)
	case "nodes":
		return w.checkNode()
	case "persistentvolumeclaims":
		return w.checkClaim()
	case "serviceaccounts":
		if request, ok := w.Object.(*authenticationv1.TokenRequest); ok {
			return w.checkToken(ctx, request)
		}
	case "leases.coordination.k8s.io":
		if w.Namespace != corev1.NamespaceNodeLease || w.Name != w.node {
			return w.refuse("may write only its own Lease in %s", corev1.NamespaceNodeLease)
		}
	case "csinodes.storage.k8s.io":
		if w.Name != w.node {
			return w.refuse("may write only its own CSINode")
		}
	case "resourceslices.resource.k8s.io":
		return w.checkSlice()
	case "certificatesigningrequests.certificates.k8s.io":
		return w.checkSigningRequest()
	}
	return nil
}

func (w nodeWrite) checkPod(ctx context.Context) error {
	old, _ := w.Old.(*corev1.Pod)
	switch {
	case w.Subresource == "" && w.Operation == admission.Create:
		return w.checkMirrorPod(ctx, w.Object.(*corev1.Pod))
	case w.Subresource == "" && w.Operation == admission.Delete:
		return w.mustRun(old)
	case w.Subresource == "status":
		// Labels would let it draw a Service's traffic, and claims earn it the right to read them.
		pod := w.Object.(*corev1.Pod)
		if !maps.Equal(pod.Labels, old.Labels) || !equality.Semantic.DeepEqual(pod.Status.ResourceClaimStatuses, old.Status.ResourceClaimStatuses) {
			return w.refuse("may not change a pod's labels or resource claims")
		}
		return w.mustRun(old)
	case w.Subresource == "eviction":
		pod, err := rest.ClientFor[corev1.Pod](w.registry).Get(ctx, w.Namespace, w.Name)
		if err != nil {
			return err
		}
		if eviction, ok := w.Object.(*policyv1.Eviction); ok { // it must miss a successor on another node
			if eviction.DeleteOptions == nil {
				eviction.DeleteOptions = &metav1.DeleteOptions{}
			}
			if eviction.DeleteOptions.Preconditions == nil {
				eviction.DeleteOptions.Preconditions = metav1.NewUIDPreconditions(string(pod.UID))
			}
		}
		return w.mustRun(pod)
	}
	return w.refuse("may only create mirror pods, and delete, evict or report on its own pods")
}

func (w nodeWrite) mustRun(pod *corev1.Pod) error {
	if pod.Spec.NodeName != w.node {
		return w.refuse("may act only on the pods that are bound to it")
	}
	return nil
}

func (w nodeWrite) checkMirrorPod(ctx context.Context, pod *corev1.Pod) error {
	if !isMirrorPod(pod) || pod.Spec.NodeName != w.node {
		return w.refuse("may create only mirror pods that are bound to itself")
	}
	if len(podrefs.OfPod(pod)) > 0 || len(pod.Spec.ResourceClaims) > 0 || len(tokenProjections(pod)) > 0 ||
		slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.CSI != nil }) {
		return w.refuse("may not create a pod that refers to a service account, Secret, ConfigMap, claim or CSI driver")
	}
	if len(pod.OwnerReferences) != 1 {
		return w.refuse("must be the one owner of its mirror pods")
	}
	node, err := rest.ClientFor[corev1.Node](w.registry).Get(ctx, "", w.node)
	if err != nil {
		return err
	}
	owner := pod.OwnerReferences[0]
	if owner.BlockOwnerDeletion != nil && !*owner.BlockOwnerDeletion {
		owner.BlockOwnerDeletion = nil
	}
	if !equality.Semantic.DeepEqual(owner, metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}) {
		return w.refuse("must be the controlling owner of its mirror pods, by its present UID and without blockOwnerDeletion")
	}
	return nil
}

func (w nodeWrite) checkNode() error {
	if w.Name != w.node {
		return w.refuse("may not change the node %q", w.Name)
	}
	node, ok := w.Object.(*corev1.Node)
	if !ok {
		return nil
	}
	old, updating := w.Old.(*corev1.Node)
	if !updating {
		old = &corev1.Node{}
	}
	if updating && !equality.Semantic.DeepEqual(node.Spec.Taints, old.Spec.Taints) {
		return w.refuse("may not change its taints")
	}
	if updating && !equality.Semantic.DeepEqual(node.OwnerReferences, old.OwnerReferences) {
		return w.refuse("may not change its owners")
	}
	var reserved []string
	for _, labels := range []map[string]string{node.Labels, old.Labels} {
		for key := range labels {
			now, has := node.Labels[key]
			before, had := old.Labels[key]
			if (now != before || has != had) && isReservedLabel(key) {
				reserved = append(reserved, key)
			}
		}
	}
	if slices.Sort(reserved); len(reserved) > 0 {
		return w.refuse("may not set or change the labels %s", strings.Join(slices.Compact(reserved), ", "))
	}
	return nil
}

// isReservedLabel reports whether administrators can rely on a label to steer pods.
func isReservedLabel(key string) bool {
	domain, _, qualified := strings.Cut(key, "/")
	within := func(parent string) bool {
		return qualified && (domain == parent || strings.HasSuffix(domain, "."+parent))
	}
	return (within("kubernetes.io") || within("k8s.io")) && !kubeletapis.IsKubeletLabel(key)
}

// checkClaim lets a node report only on the growth of a volume.
func (w nodeWrite) checkClaim() error {
	if w.Subresource != "status" {
		return w.refuse("may write only the status of a claim")
	}
	rest := func(obj runtime.Object) *corev1.PersistentVolumeClaim {
		claim := obj.(*corev1.PersistentVolumeClaim).DeepCopy()
		claim.ResourceVersion, claim.ManagedFields = "", nil
		status := &claim.Status
		status.Capacity, status.Conditions, status.AllocatedResources, status.AllocatedResourceStatuses = nil, nil, nil, nil
		return claim
	}
	if !equality.Semantic.DeepEqual(rest(w.Object), rest(w.Old)) {
		return w.refuse("may change only a claim's capacity, allocated resources and conditions")
	}
	return nil
}

func (w nodeWrite) checkSlice() error {
	for _, obj := range []runtime.Object{w.Object, w.Old} {
		if obj == nil {
			continue
		}
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(obj)
		if spec, _ := content["spec"].(map[string]any); err != nil || spec["nodeName"] != w.node {
			return w.refuse("may write only its own ResourceSlices")
		}
	}
	return nil
}

func (w nodeWrite) checkSigningRequest() error {
	csr, ok := w.Object.(*signingRequest)
	if !ok || w.Operation != admission.Create ||
		csr.Spec.SignerName != certificatesv1.KubeletServingSignerName && csr.Spec.SignerName != certificatesv1.KubeAPIServerClientKubeletSignerName {
		return nil
	}
	if parsed, err := parseSigningRequest(csr); err != nil || parsed.Subject.CommonName != w.User.GetName() {
		return w.refuse("may ask only for certificates with the common name %s", w.User.GetName())
	}
	return nil
}
