package aggregate

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"kermo.dev/apiserver/internal/rest"
)

// automanaged is "onstart" on the APIService of a built-in group version, and
// "true" on that of a custom one, which goes when its last definition does.
const automanaged = "kube-aggregator.kubernetes.io/automanaged"

// builtinPriorities holds upstream's group and version priority by APIService name.
var builtinPriorities = map[string][2]int32{
	"v1.": {18000, 1}, "v1.apps": {17800, 15}, "v1.events.k8s.io": {17750, 15},
	"v1.authentication.k8s.io": {17700, 15}, "v1.authorization.k8s.io": {17600, 15},
	"v1.autoscaling": {17500, 15}, "v2.autoscaling": {17500, 30}, "v1.batch": {17400, 15},
	"v1.certificates.k8s.io": {17300, 15}, "v1.networking.k8s.io": {17200, 15}, "v1.policy": {17100, 15},
	"v1.rbac.authorization.k8s.io": {17000, 15}, "v1.storage.k8s.io": {16800, 15},
	"v1.apiextensions.k8s.io": {16700, 15}, "v1.admissionregistration.k8s.io": {16700, 15},
	"v1.scheduling.k8s.io": {16600, 15}, "v1.coordination.k8s.io": {16500, 15}, "v1.node.k8s.io": {16300, 15},
	"v1.discovery.k8s.io": {16200, 15}, "v1.resource.k8s.io": {16200, 21}, "v1.flowcontrol.apiserver.k8s.io": {16100, 21},
}

func nameOf(gv schema.GroupVersion) string { return gv.Version + "." + gv.Group }

func isBuiltin(gv schema.GroupVersion) bool {
	_, ok := builtinPriorities[nameOf(gv)]
	return ok || gv == registration.SchemeGroupVersion
}

// Run checks the aggregated servers and keeps the local APIServices, until ctx ends.
func (a *Aggregator) Run(ctx context.Context) {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	for a.services.Await(ctx) {
		for _, b := range a.sortedBackends() {
			if !b.watched {
				b.watched = true
				watchers.Go(func() { a.watch(ctx, b) })
			}
		}
		var retry <-chan time.Time
		if err := a.registerLocal(ctx); err != nil && ctx.Err() == nil {
			a.Log.Warn("keeping the local APIServices failed; trying again", zap.Error(err))
			retry = time.After(2 * time.Second)
		}
		select {
		case <-ctx.Done():
			return
		case <-a.wake:
		case <-retry:
		}
	}
}

func (a *Aggregator) registerLocal(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	// In this order: an APIService is then never newer than our view of its definitions.
	a.mu.RLock()
	known := maps.Clone(a.known)
	a.mu.RUnlock()
	if err := a.Settle(ctx); err != nil {
		return err
	}
	var errs []error
	served := map[string]bool{nameOf(registration.SchemeGroupVersion): true}
	for _, kind := range a.Dialer.Registry.Kinds() {
		if name := nameOf(kind.GroupVersion); !served[name] && known[name] == nil {
			if _, err := a.services.Create(ctx, localService(kind.GroupVersion), rest.WriteOptions{Manager: manager}); !apierrors.IsAlreadyExists(err) {
				errs = append(errs, err)
			}
		}
		served[nameOf(kind.GroupVersion)] = true
	}
	for name, s := range known {
		if s.Labels[automanaged] == "true" && !served[name] {
			if err := a.services.Delete(ctx, "", name, *metav1.NewPreconditionDeleteOptions(string(s.UID))); !apierrors.IsNotFound(err) {
				errs = append(errs, err)
			}
		} else if s.Spec.Service == nil {
			errs = append(errs, a.setCondition(ctx, s, helper.NewLocalAvailableAPIServiceCondition()))
		}
	}
	return errors.Join(errs...)
}

func localService(gv schema.GroupVersion) *apiService {
	label := "onstart"
	priorities, builtin := builtinPriorities[nameOf(gv)]
	if !builtin {
		label, priorities = "true", [2]int32{1000, 100}
	}
	return &apiService{
		ObjectMeta: metav1.ObjectMeta{Name: nameOf(gv), Labels: map[string]string{automanaged: label}},
		Spec:       registration.APIServiceSpec{Group: gv.Group, Version: gv.Version, GroupPriorityMinimum: priorities[0], VersionPriority: priorities[1]},
	}
}
