package upkeep

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/scheduling"
	"kermo.dev/apiserver/internal/rest"
)

// name is that of the Service, its endpoints and the default ServiceCIDR.
const name = "kubernetes"

// asServer owns fields under upstream's name, so that either apiserver finds them its own.
var asServer = rest.WriteOptions{Manager: "kube-apiserver"}

// ensure creates obj unless an object of its name exists, and returns whichever stands there.
func ensure[T any, P interface {
	*T
	metav1.Object
}](ctx context.Context, registry *rest.Registry, obj P) (*T, error) {
	client := rest.ClientFor[T](registry)
	present, err := client.Get(ctx, obj.GetNamespace(), obj.GetName())
	if !apierrors.IsNotFound(err) {
		return present, err
	}
	if present, err = client.Create(ctx, obj, asServer); apierrors.IsAlreadyExists(err) {
		return client.Get(ctx, obj.GetNamespace(), obj.GetName())
	}
	return present, err
}

func (u *Upkeep) namespaces(ctx context.Context) (err error) {
	for _, name := range [...]string{metav1.NamespaceSystem, metav1.NamespaceDefault, metav1.NamespacePublic, corev1.NamespaceNodeLease} {
		_, failed := ensure(ctx, u.registry, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
		err = errors.Join(err, failed)
	}
	return err
}

func (u *Upkeep) priorityClasses(ctx context.Context) (err error) {
	for name, value := range scheduling.SystemClasses {
		_, failed := ensure(ctx, u.registry, &schedulingv1.PriorityClass{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Value: value, Description: "For pods without which a node or the cluster does not work.",
		})
		err = errors.Join(err, failed)
	}
	return err
}

func (u *Upkeep) service(ctx context.Context) error {
	if err := u.serviceCIDR(ctx); err != nil {
		return err
	}
	svc := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name, Labels: map[string]string{"component": "apiserver", "provider": "kubernetes"}},
		Spec: corev1.ServiceSpec{
			ClusterIP: u.cluster.Ranges[0].Addr().Next().String(),
			Ports:     []corev1.ServicePort{{Name: "https", Port: 443, TargetPort: intstr.FromInt32(u.cluster.Port), NodePort: u.cluster.NodePort}},
		},
	}
	if u.cluster.NodePort != 0 {
		svc.Spec.Type = corev1.ServiceTypeNodePort
	}
	_, err := ensure(ctx, u.registry, svc)
	return err
}

// serviceCIDR creates the default range from the flags. Of later changes to them, it follows only the step
// from one family to two.
func (u *Upkeep) serviceCIDR(ctx context.Context) error {
	want := column.Map(u.cluster.Ranges, netip.Prefix.String)
	cidr, err := ensure(ctx, u.registry, &networkingv1.ServiceCIDR{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: networkingv1.ServiceCIDRSpec{CIDRs: want}})
	if err != nil || cidr.DeletionTimestamp != nil {
		return err
	}
	client := rest.ClientFor[networkingv1.ServiceCIDR](u.registry)
	switch have := cidr.Spec.CIDRs; {
	case len(want) == 2 && slices.Equal(have, want[:1]):
		_, err = client.Update(ctx, "", name, asServer, func(cidr *networkingv1.ServiceCIDR) error {
			cidr.Spec.CIDRs = want
			return nil
		})
	case !slices.Equal(have, want):
		u.mismatch.Do(func() {
			u.log.Warn("The ServiceCIDR kubernetes differs from --service-cluster-ip-range, and stays in force until it is deleted",
				zap.Strings("serviceCIDR", have), zap.Strings("flag", want))
		})
	case len(cidr.Status.Conditions) == 0:
		status := asServer
		status.Subresource = "status"
		_, err = client.Update(ctx, "", name, status, func(cidr *networkingv1.ServiceCIDR) error {
			meta.SetStatusCondition(&cidr.Status.Conditions, metav1.Condition{
				Type: networkingv1.ServiceCIDRConditionReady, Status: metav1.ConditionTrue, Message: "The default range of Services is in use",
			})
			return nil
		})
	}
	return err
}
