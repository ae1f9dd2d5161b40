package sim

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/controllers"
	"kermo.dev/controller-manager/internal/controllers/csr"
	"kermo.dev/controller-manager/internal/controllers/nodeipam"
	"kermo.dev/controller-manager/internal/controllers/serviceaccount"
	"kermo.dev/controller-manager/internal/workload"
)

var testKey = get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))

func testConfig() controllers.Config {
	config := controllers.Defaults()
	config.MaxEndpointsPerSlice, config.TerminatedPods, config.RootCA, config.DigestKey = 3, 2, []byte("the CA"), []byte("a key")
	config.PodPools = []nodeipam.Pool{{Range: netip.MustParsePrefix("10.0.0.0/22"), NodeBits: 24}, {Range: netip.MustParsePrefix("fd00::/48"), NodeBits: 64}}
	config.ServiceRanges = []netip.Prefix{netip.MustParsePrefix("10.0.1.128/25")}
	config.TokenSigner = get(serviceaccount.NewSigner(testKey))
	authority := func() (*x509.Certificate, crypto.Signer) {
		return &x509.Certificate{NotAfter: time.Date(2031, 1, 1, 0, 0, 0, 0, time.UTC), PublicKey: testKey.Public()}, testKey
	}
	config.Authorities = map[string]csr.Authority{certificatesv1.KubeAPIServerClientKubeletSignerName: authority, certificatesv1.KubeletServingSignerName: authority}
	return config
}

// setDefaults stands in for the apiserver's defaults, and spares the tests their selectors and templates.
func setDefaults(obj api.Object) {
	pods := func(selector **metav1.LabelSelector, template *corev1.PodTemplateSpec) {
		if *selector == nil {
			*selector, template.Labels = &metav1.LabelSelector{MatchLabels: map[string]string{"app": obj.GetName()}}, map[string]string{"app": obj.GetName()}
		}
	}
	switch obj := obj.(type) {
	case *corev1.Pod:
		obj.Status.Phase = cmp.Or(obj.Status.Phase, corev1.PodPending)
	case *corev1.Namespace:
		obj.Spec.Finalizers = []corev1.FinalizerName{corev1.FinalizerKubernetes}
	case *corev1.Service:
		obj.Spec.IPFamilies = append(obj.Spec.IPFamilies, corev1.IPv4Protocol)
	case *appsv1.Deployment:
		pods(&obj.Spec.Selector, &obj.Spec.Template)
		obj.Spec.Strategy.Type = cmp.Or(obj.Spec.Strategy.Type, appsv1.RollingUpdateDeploymentStrategyType)
		obj.Spec.Strategy.RollingUpdate = cmp.Or(obj.Spec.Strategy.RollingUpdate, &appsv1.RollingUpdateDeployment{MaxSurge: new(intstr.FromInt(1))})
	case *appsv1.ReplicaSet:
		pods(&obj.Spec.Selector, &obj.Spec.Template)
	case *appsv1.StatefulSet:
		pods(&obj.Spec.Selector, &obj.Spec.Template)
	case *appsv1.DaemonSet:
		pods(&obj.Spec.Selector, &obj.Spec.Template)
		obj.Spec.UpdateStrategy.Type = cmp.Or(obj.Spec.UpdateStrategy.Type, appsv1.RollingUpdateDaemonSetStrategyType)
		obj.Spec.UpdateStrategy.RollingUpdate = cmp.Or(obj.Spec.UpdateStrategy.RollingUpdate, &appsv1.RollingUpdateDaemonSet{MaxUnavailable: new(intstr.FromInt(1))})
	case *batchv1.Job:
		pods(&obj.Spec.Selector, &obj.Spec.Template)
	}
}

// refTo reads a kind and a name such as "web" or "kube-system/web". The default namespace is "ns".
func refTo(kind, name string) api.Ref {
	i := slices.IndexFunc(resources, func(r *api.Resource) bool { return r.Kind == kind })
	if i < 0 {
		panic("unknown kind " + kind)
	}
	ref := api.Ref{Resource: resources[i], Name: name}
	if namespace, name, ok := strings.Cut(name, "/"); ok {
		ref.Namespace, ref.Name = namespace, name
	} else if ref.Resource.Namespaced {
		ref.Namespace = "ns"
	}
	return ref
}

var macro = regexp.MustCompile(`\$(\w+)\(([^)]*)\)`)

// expand replaces the shorthands that tests use in YAML.
func (s *server) expand(text string) string {
	return macro.ReplaceAllStringFunc(text, func(call string) string {
		match := macro.FindStringSubmatch(call)
		switch args := strings.Fields(match[2]); match[1] {
		case "image":
			return "template: {spec: {containers: [{name: c, image: " + args[0] + "}]}}"
		case "ready":
			return fmt.Sprintf("conditions: [{type: Ready, status: %q, lastTransitionTime: %s}]", args[0], s.now.Format(time.RFC3339))
		case "now":
			return s.now.Format(metav1.RFC3339Micro)
		case "uid":
			return string(s.objects[refTo(args[0], args[1])].GetUID())
		case "owner":
			ref := refTo(args[0], args[1])
			return fmt.Sprintf("{apiVersion: %s, kind: %s, name: %s, uid: %s, blockOwnerDeletion: true}", ref.Resource.GroupVersion(), args[0], args[1], s.objects[ref].GetUID())
		case "base64":
			return base64.StdEncoding.EncodeToString([]byte(match[2]))
		case "request": // a node's name, and then any names and addresses
			template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + args[0], Organization: []string{"system:nodes"}}}
			for _, host := range args[1:] {
				if ip := net.ParseIP(host); ip != nil {
					template.IPAddresses = append(template.IPAddresses, ip)
				} else {
					template.DNSNames = append(template.DNSNames, host)
				}
			}
			der := get(x509.CreateCertificateRequest(rand.Reader, template, testKey))
			return base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
		}
		panic("unknown shorthand " + call)
	})
}

// apply creates an object from YAML, or merges the YAML into it.
func (s *server) apply(kind, name, text string) {
	w := api.Write{Verb: api.Patch, Ref: refTo(kind, name), Subresource: everything, JSON: get(yaml.YAMLToJSON([]byte(s.expand(text))))}
	if s.objects[w.Ref] == nil {
		w.Verb, w.Object = api.Create, w.Resource.New()
		must(yaml.UnmarshalStrict(w.JSON, w.Object))
		w.Object.SetNamespace(w.Namespace)
		w.Object.SetName(w.Name)
	}
	get(s.write(w))
}

// runPod takes a pod one step on, as the scheduler and its kubelet would, and reports whether there was a
// step to take. A pod does what its image says: "exit-N" ends with that code, and "unready" never gets ready.
func (s *server) runPod(old *corev1.Pod, node string) bool {
	pod, image := old.DeepCopy(), old.Spec.Containers[0].Image
	exit, exits := strings.CutPrefix(image, "exit-")
	code, _ := strconv.Atoi(exit)
	switch {
	case pod.DeletionTimestamp != nil && *pod.DeletionGracePeriodSeconds > 0 && workload.Finished(pod):
		s.delete(api.RefOf(pod), pod, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))})
		return true
	case workload.Finished(pod), pod.Spec.NodeName == "" && pod.DeletionTimestamp != nil:
		return false
	case pod.Spec.NodeName == "":
		if pod.Spec.NodeName = node; pod.Spec.Affinity != nil {
			pod.Spec.NodeName = pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchFields[0].Values[0]
		}
	case pod.DeletionTimestamp != nil:
		s.finish(pod, 137)
	case pod.Status.Phase == corev1.PodPending:
		pod.Status.Phase, pod.Status.StartTime = corev1.PodRunning, &pod.CreationTimestamp
		pod.Status.PodIP = fmt.Sprintf("10.9.%d.%d", s.revision/250, s.revision%250+1)
		if image != "unready" {
			pod = workload.WithCondition(pod, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue}, metav1.NewTime(s.now.Truncate(time.Second)))
		}
	case exits:
		s.finish(pod, int32(code))
	default:
		return false
	}
	s.commit(api.RefOf(pod), pod)
	return true
}

func (s *server) finish(pod *corev1.Pod, code int32) {
	if pod.Status.Phase, pod.Status.Conditions = corev1.PodFailed, nil; code == 0 {
		pod.Status.Phase = corev1.PodSucceeded
	}
	end := &corev1.ContainerStateTerminated{ExitCode: code, FinishedAt: metav1.NewTime(s.now.Truncate(time.Second))}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "c", State: corev1.ContainerState{Terminated: end}}}
}
