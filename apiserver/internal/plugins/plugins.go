// Package plugins holds the built-in admission plugins, one a file. This file gives their order.
package plugins

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/configfile"
)

type availability int

const (
	byDefault availability = iota
	onRequest
	unsupported // enabling it stops start-up, since the operator counts on its protection
)

type entry struct {
	name string
	availability
	// build is nil for a plugin that another package provides, and for one that upstream enables but
	// keeps idle behind a feature gate.
	build func(*environment) (admission.Plugin, error)
}

var order = []entry{
	{"AlwaysAdmit", onRequest, nil},
	{"NamespaceAutoProvision", unsupported, nil},
	{"NamespaceLifecycle", byDefault, namespaceLifecycle},
	{"NamespaceExists", onRequest, namespaceExists},
	{"LimitPodHardAntiAffinityTopology", onRequest, limitAntiAffinity},
	{"LimitRanger", byDefault, limitRanger},
	{"ServiceAccount", byDefault, serviceAccount},
	{"NodeRestriction", onRequest, nodeRestriction},
	{"TaintNodesByCondition", byDefault, taintNewNodes},
	{"AlwaysPullImages", onRequest, alwaysPullImages},
	{"ImagePolicyWebhook", unsupported, nil},
	{"PodSecurity", byDefault, podSecurity},
	{"PodNodeSelector", unsupported, nil},
	{"Priority", byDefault, priority},
	{"DefaultTolerationSeconds", byDefault, defaultTolerations},
	{"PodTolerationRestriction", unsupported, nil},
	{"EventRateLimit", unsupported, nil},
	{"ExtendedResourceToleration", onRequest, extendedResourceToleration},
	{"DefaultStorageClass", byDefault, defaultStorageClass},
	{"StorageObjectInUseProtection", byDefault, storageProtection},
	{"OwnerReferencesPermissionEnforcement", onRequest, ownerReferences},
	{"PersistentVolumeClaimResize", byDefault, claimResize},
	{"RuntimeClass", byDefault, runtimeClass},
	{"CertificateApproval", byDefault, certificateApproval},
	{"CertificateSigning", byDefault, certificateSigning},
	{"ClusterTrustBundleAttest", byDefault, nil},
	{"CertificateSubjectRestriction", byDefault, certificateSubject},
	{"DefaultIngressClass", byDefault, defaultIngressClass},
	{"DenyServiceExternalIPs", onRequest, denyExternalIPs},
	{"PodTopologyLabels", byDefault, nil},
	{"MutatingAdmissionPolicy", byDefault, nil},
	{"MutatingAdmissionWebhook", byDefault, nil},
	{"ValidatingAdmissionPolicy", byDefault, nil},
	{"ValidatingAdmissionWebhook", byDefault, nil},
	{"ResourceQuota", byDefault, resourceQuota},
	{"AlwaysDeny", onRequest, alwaysDeny},
}

// Options are the admission flags.
type Options struct {
	enable, disable                     []string
	configFile                          string
	notReadySeconds, unreachableSeconds int64
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&o.enable, "enable-admission-plugins", nil, "admission plugins to run besides the default ones, such as NodeRestriction")
	flags.StringSliceVar(&o.disable, "disable-admission-plugins", nil, "default admission plugins not to run")
	flags.StringVar(&o.configFile, "admission-control-config-file", "", "AdmissionConfiguration file")
	flags.Int64Var(&o.notReadySeconds, "default-not-ready-toleration-seconds", 300, "how long a pod stays on a node that is not ready, unless it says otherwise")
	flags.Int64Var(&o.unreachableSeconds, "default-unreachable-toleration-seconds", 300, "how long a pod stays on an unreachable node, unless it says otherwise")
}

// environment is what the plugins are built from.
type environment struct {
	*Options
	registry   *rest.Registry
	authorizer *authz.Authorizer
	configs    map[string]*configfile.Document // by plugin
}

// Chain returns the enabled plugins in upstream's order. Each of provided takes the place of its name.
func Chain(o *Options, reg *rest.Registry, authorizer *authz.Authorizer, provided ...admission.Plugin) (chain admission.Chain, _ error) {
	if err := o.checkNames(); err != nil {
		return nil, err
	}
	configs, err := readConfigs(o.configFile)
	if err != nil {
		return nil, err
	}
	env := &environment{o, reg, authorizer, configs}
	for _, e := range order {
		if !slices.Contains(o.enable, e.name) && (e.availability != byDefault || slices.Contains(o.disable, e.name)) {
			continue
		}
		if config := configs[e.name]; config != nil && e.name != "PodSecurity" {
			return nil, fmt.Errorf("%s: the plugin %s takes no configuration in Kermo", o.configFile, e.name)
		}
		if i := slices.IndexFunc(provided, func(p admission.Plugin) bool { return p.Name == e.name }); i >= 0 {
			chain = append(chain, provided[i])
		} else if e.build != nil {
			plugin, err := e.build(env)
			if err != nil {
				return nil, err
			}
			plugin.Name = e.name
			chain = append(chain, plugin)
		}
	}
	return chain, nil
}

func (o *Options) checkNames() error {
	for _, name := range slices.Concat(o.enable, o.disable) {
		enabled, i := slices.Contains(o.enable, name), position(name)
		switch {
		case i < 0:
			return fmt.Errorf("there is no admission plugin %q", name)
		case enabled && slices.Contains(o.disable, name):
			return fmt.Errorf("the admission plugin %s is both enabled and disabled", name)
		case enabled && order[i].availability == unsupported:
			return fmt.Errorf("the admission plugin %s is not supported: take it out of --enable-admission-plugins", name)
		}
	}
	return nil
}

func position(name string) int {
	return slices.IndexFunc(order, func(e entry) bool { return e.name == name })
}

// hook is a mutator or a validator.
type hook = func(context.Context, *admission.Request) error

// on returns a hook that runs f for writes of an object of type T, whatever the subresource. Old is
// nil on a create.
func on[T any](f func(ctx context.Context, r *admission.Request, obj, old *T) error) hook {
	return func(ctx context.Context, r *admission.Request) error {
		obj, ok := any(r.Object).(*T)
		if !ok {
			return nil
		}
		old, _ := any(r.Old).(*T)
		return f(ctx, r, obj, old)
	}
}

// onCreate returns a hook that runs f for each new object of type T.
func onCreate[T any](f func(ctx context.Context, r *admission.Request, obj *T) error) hook {
	return on(func(ctx context.Context, r *admission.Request, obj, _ *T) error {
		if r.Operation != admission.Create {
			return nil
		}
		return f(ctx, r, obj)
	})
}

func forbidden(r *admission.Request, format string, args ...any) *apierrors.StatusError {
	name := r.Name
	if obj, ok := r.Object.(metav1.Object); ok && name == "" {
		name = obj.GetGenerateName()
	}
	return apierrors.NewForbidden(r.Resource.GroupResource(), name, fmt.Errorf(format, args...))
}

// find returns an object of a mirror, or nil if etcd has none either: what was just made must be found.
func find[T any](ctx context.Context, mirror *rest.Mirror[T], namespace, name string) (*T, error) {
	if source := mirror.Source(); source.Unreadable() != nil {
		obj, err := source.Get(ctx, namespace, name)
		if apierrors.IsNotFound(err) {
			return nil, nil
		}
		return obj, err
	}
	if obj := mirror.Get(namespace, name); obj != nil {
		return obj, nil
	}
	err := mirror.CatchUp(ctx)
	return mirror.Get(namespace, name), err
}

// list returns a mirror's objects, and never mistakes one that has not loaded for an empty one.
// Like find, it asks etcd while the mirror is stuck, so one unreadable object stops only its own namespace.
func list[T any](ctx context.Context, mirror *rest.Mirror[T], namespace string) ([]*T, error) {
	if source := mirror.Source(); source.Unreadable() != nil {
		return source.List(ctx, namespace, nil)
	}
	if err := mirror.Loaded(ctx); err != nil {
		return nil, err
	}
	return mirror.List(namespace), nil
}

// kindOf returns the first served version of a resource, or nil.
func kindOf(reg *rest.Registry, resource schema.GroupResource) *rest.Kind {
	for _, kind := range reg.Kinds() {
		if kind.GVR().GroupResource() == resource {
			return kind
		}
	}
	return nil
}

func alwaysDeny(*environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: func(_ context.Context, r *admission.Request) error {
		return apierrors.NewForbidden(r.Resource.GroupResource(), r.Name, errors.New("the AlwaysDeny plugin refuses every write"))
	}}, nil
}
