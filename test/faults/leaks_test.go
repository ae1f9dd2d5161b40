//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes/scheme"
)

var (
	podInPath      = regexp.MustCompile(`/pod(?:s/)?([0-9a-f-]{32,36})`)
	clusterAddress = regexp.MustCompile(`\b10\.(?:9[6-9]|10\d|11[01]|244)\.\d+\.\d+\b/?`) // a Service's, a pod's, or a range
)

// holdsOnly compares a host's sandboxes, folders, mounts, cgroups and addresses with its pods.
func (s *site) holdsOnly(t *testing.T, host string, pods []corev1.Pod) (err error) {
	uids, podAddresses := sets.New[string](), sets.New[string]()
	for _, pod := range pods {
		if hash, static := pod.Annotations[corev1.MirrorPodAnnotationKey]; static {
			uids.Insert(hash)
		}
		uids.Insert(string(pod.UID))
		if pod.Spec.HostNetwork {
			continue
		}
		if podAddresses.Has(pod.Status.PodIP) {
			err = errors.Join(err, fmt.Errorf("%s is handed out twice", pod.Status.PodIP))
		}
		podAddresses.Insert(pod.Status.PodIP)
	}
	if sandboxes := len(running(host, "pause")); sandboxes != len(pods) {
		err = errors.Join(err, fmt.Errorf("%s runs %d sandboxes for %d pods", host, sandboxes, len(pods)))
	}
	mounts, _ := filepath.Glob(s.OnDisk(host, "/var/lib/kubelet/pods/*/volumes/*/*")) // the pattern is sound
	for _, mount := range mounts {
		if _, below, _ := strings.Cut(mount, "/kubelet/pods/"); !uids.Has(strings.Split(below, "/")[0]) {
			err = errors.Join(err, fmt.Errorf("%s keeps the volume %s", host, below))
		}
	}
	root := s.Proc(t, host)
	table, _ := os.ReadFile(root + "/mountinfo")
	groups, _ := filepath.Glob(root + "/root/sys/fs/cgroup/*/kubepods/*/pod*") // on cgroup v1
	unified, _ := filepath.Glob(root + "/root/sys/fs/cgroup/kubepods/*/pod*")
	for what, text := range map[string]string{"a mount": string(table), "a cgroup": fmt.Sprint(groups, unified)} {
		named := podInPath.FindAllStringSubmatch(text, -1)
		if len(named) == 0 {
			err = errors.Join(err, fmt.Errorf("%s shows no pod with %s", host, what))
		}
		for _, match := range named {
			if !uids.Has(match[1]) {
				err = errors.Join(err, fmt.Errorf("%s keeps %s of the pod %s", host, what, match[1]))
			}
		}
	}
	leases, _ := os.ReadDir(s.OnDisk(host, "/var/lib/cni/networks/kermo")) // absent until the first pod
	leased := sets.New[string]()
	for _, lease := range leases {
		if _, invalid := netip.ParseAddr(lease.Name()); invalid == nil {
			leased.Insert(lease.Name())
		}
	}
	if !leased.Equal(podAddresses) {
		err = errors.Join(err, fmt.Errorf("%s has reserved %v for pods with %v", host, sets.List(leased), sets.List(podAddresses)))
	}
	return err
}

// routesOnly compares the addresses in a host's proxy rules with the Services and pods that exist.
func (s *site) routesOnly(t *testing.T, host string, services []corev1.Service, pods []corev1.Pod) error {
	rules, err := s.TryExec(t, host, "nft", "list", "table", "ip", "kube-proxy")
	if err != nil {
		return err
	}
	stray := sets.New(slices.DeleteFunc(clusterAddress.FindAllString(rules, -1), func(a string) bool { return strings.HasSuffix(a, "/") })...)
	if !stray.Has(steady[workers[0]]) {
		return fmt.Errorf("%s has no rule for %s", host, steady[workers[0]])
	}
	for _, service := range services {
		stray.Delete(service.Spec.ClusterIP)
	}
	for _, pod := range pods {
		stray.Delete(pod.Status.PodIP)
	}
	if len(stray) > 0 {
		return fmt.Errorf("%s keeps rules for %v", host, sets.List(stray))
	}
	return nil
}

// allocationsAreExact compares the records of Service addresses and node ports with the Services.
func (s *site) allocationsAreExact(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	services, errServices := s.client.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	records, errRecords := s.client.NetworkingV1().IPAddresses().List(ctx, metav1.ListOptions{})
	stored, errStored := s.truth.etcd.Get(ctx, registry+"ranges/servicenodeports")
	if err := errors.Join(errServices, errRecords, errStored); err != nil {
		return err
	}
	if stored.Count == 0 {
		return errors.New("there is no record of node ports")
	}
	var bitmap corev1.RangeAllocation
	if err := runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), stored.Kvs[0].Value, &bitmap); err != nil {
		return err
	}
	used, recorded, ports, taken := sets.New[string](), sets.New[string](), sets.New[int32](), 0
	for _, service := range services.Items {
		used.Insert(service.Spec.ClusterIP)
		for _, port := range service.Spec.Ports {
			ports.Insert(port.NodePort)
		}
	}
	for _, record := range records.Items {
		recorded.Insert(record.Name)
	}
	for _, eight := range bitmap.Data {
		taken += bits.OnesCount8(eight)
	}
	if !used.Delete(corev1.ClusterIPNone).Equal(recorded) || ports.Delete(0).Len() != taken {
		return fmt.Errorf("%v and %d ports are reserved for %v and %v", sets.List(recorded), taken, sets.List(used), sets.List(ports))
	}
	return nil
}
