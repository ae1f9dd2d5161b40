//nolint:staticcheck // Endpoints are deprecated, and still kept for the kubernetes Service
package upkeep

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/rawkey"
	"kermo.dev/apiserver/internal/rest"
)

// Each apiserver keeps a key alive under leasePrefix, as upstream's do, and lists all that it finds there.
const (
	leasePrefix  = "masterleases/"
	leaseTTL     = 15 * time.Second
	leaseRenewal = 10 * time.Second
)

func (u *Upkeep) leaseKey() string { return leasePrefix + u.cluster.Address.String() }

func (u *Upkeep) announce(ctx context.Context) error {
	u.presence.Lock()
	defer u.presence.Unlock()
	if u.withdrawn {
		return nil
	}
	value, err := rawkey.Encode("Endpoints", &corev1.Endpoints{
		Subsets: []corev1.EndpointSubset{{Addresses: []corev1.EndpointAddress{{IP: u.cluster.Address.String()}}}},
	})
	if err != nil {
		return err
	}
	lease, _, err := u.registry.Store().Get(ctx, u.leaseKey())
	if err != nil {
		return err
	}
	result, err := u.registry.Store().Put(ctx, u.leaseKey(), value, lease.Revision, leaseTTL)
	if err == nil && !result.Committed {
		err = errors.New("its lease expired or was taken by another server with the same --advertise-address")
	}
	if err != nil {
		return err
	}
	return u.publish(ctx)
}

// Withdraw takes this server out of the kubernetes Service, so that pods turn to the others before it stops.
func (u *Upkeep) Withdraw(ctx context.Context) {
	u.presence.Lock()
	defer u.presence.Unlock()
	if u.withdrawn = true; !u.cluster.Address.IsValid() {
		return
	}
	lease, _, err := u.registry.Store().Get(ctx, u.leaseKey())
	if err == nil && lease.Revision != 0 {
		_, err = u.registry.Store().Delete(ctx, u.leaseKey(), lease.Revision)
	}
	if err == nil {
		err = u.publish(ctx)
	}
	if err != nil {
		u.log.Warn("This server stays in the kubernetes Service until its lease expires", zap.Error(err))
	}
}

// publish makes the Service's endpoints those servers that hold a lease.
func (u *Upkeep) publish(ctx context.Context) error {
	named := metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name}
	// Each change reads the leases anew, after the object, so that a stale list loses the race for it.
	err := upsert(ctx, u.registry, &corev1.Endpoints{ObjectMeta: named}, func(e *corev1.Endpoints) error {
		servers, err := u.servers(ctx)
		metav1.SetMetaDataLabel(&e.ObjectMeta, discoveryv1.LabelSkipMirror, "true")
		if e.Subsets = nil; len(servers) > 0 {
			e.Subsets = []corev1.EndpointSubset{{Ports: []corev1.EndpointPort{{Name: "https", Port: u.cluster.Port, Protocol: corev1.ProtocolTCP}}}}
		}
		for _, ip := range servers {
			e.Subsets[0].Addresses = append(e.Subsets[0].Addresses, corev1.EndpointAddress{IP: ip})
		}
		return err
	})
	family := discoveryv1.AddressTypeIPv4
	if u.cluster.Address.Is6() {
		family = discoveryv1.AddressTypeIPv6
	}
	return errors.Join(err, upsert(ctx, u.registry, &discoveryv1.EndpointSlice{ObjectMeta: named, AddressType: family}, func(s *discoveryv1.EndpointSlice) error {
		servers, err := u.servers(ctx)
		metav1.SetMetaDataLabel(&s.ObjectMeta, discoveryv1.LabelServiceName, name)
		s.Ports, s.Endpoints = []discoveryv1.EndpointPort{{Name: new("https"), Port: new(u.cluster.Port), Protocol: new(corev1.ProtocolTCP)}}, nil
		for _, ip := range servers {
			s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)}})
		}
		return err
	}))
}

func (u *Upkeep) servers(ctx context.Context) (addresses []string, err error) {
	page, err := u.registry.Store().Range(ctx, leasePrefix, leasePrefix, 0, 0)
	if err != nil {
		return nil, err
	}
	for _, record := range page.Records {
		var lease corev1.Endpoints
		if err := rawkey.Decode(record.Value, &lease); err != nil {
			return nil, fmt.Errorf("reading %s: %w", record.Key, err)
		}
		if len(lease.Subsets) > 0 && len(lease.Subsets[0].Addresses) > 0 {
			addresses = append(addresses, lease.Subsets[0].Addresses[0].IP)
		}
	}
	slices.Sort(addresses)
	u.listed.Store(&addresses)
	return addresses, nil
}

// upsert applies change to the stored object, or creates blank with it.
func upsert[T any, P interface {
	*T
	metav1.Object
}](ctx context.Context, registry *rest.Registry, blank P, change func(*T) error) error {
	client := rest.ClientFor[T](registry)
	_, err := client.Update(ctx, blank.GetNamespace(), blank.GetName(), asServer, change)
	if !apierrors.IsNotFound(err) {
		return err
	}
	if err := change(blank); err != nil {
		return err
	}
	_, err = client.Create(ctx, blank, asServer)
	return err
}
