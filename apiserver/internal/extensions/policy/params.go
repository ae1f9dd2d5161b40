package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	registration "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/rest"
)

func (p *Policies) resolve(kind *registration.ParamKind) *rest.Kind {
	wanted := schema.FromAPIVersionAndKind(kind.APIVersion, kind.Kind)
	for _, served := range p.matcher.Registry.Kinds() {
		if served.GVK() == wanted && served.Stored() {
			return served
		}
	}
	return nil
}

// params returns the objects with which a policy runs for a request in the
// namespace: one nil if it takes none, and nothing if it is not to run at all.
func (p *Policies) params(ctx context.Context, paramKind *registration.ParamKind, ref *registration.ParamRef, namespace string) ([]runtime.Object, error) {
	if paramKind == nil {
		return []runtime.Object{nil}, nil
	}
	kind := p.resolve(paramKind)
	switch {
	case kind == nil:
		return nil, fmt.Errorf("its paramKind %s %s is not served", paramKind.APIVersion, paramKind.Kind)
	case ref == nil:
		return []runtime.Object{nil}, nil
	case kind.Namespaced && ref.Namespace == "" && namespace == "":
		return nil, errors.New("paramRef needs a namespace, because the object has none")
	case kind.Namespaced:
		namespace = cmp.Or(ref.Namespace, namespace)
	case ref.Namespace != "":
		return nil, errors.New("paramRef has a namespace, but paramKind is cluster-scoped")
	default:
		namespace = ""
	}
	found, err := findParams(ctx, kind, ref, namespace)
	if err != nil {
		return nil, err
	}
	if len(found) == 0 && ptr.Deref(ref.ParameterNotFoundAction, registration.DenyAction) == registration.DenyAction {
		return nil, errors.New("no params found, and parameterNotFoundAction is Deny")
	}
	params := make([]runtime.Object, len(found))
	for i, obj := range found {
		params[i] = match.WithKind(obj, kind.GVK())
	}
	return params, nil
}

func findParams(ctx context.Context, kind *rest.Kind, ref *registration.ParamRef, namespace string) ([]rest.Object, error) {
	if ref.Name == "" {
		selector, err := metav1.LabelSelectorAsSelector(ref.Selector)
		if err != nil {
			return nil, err
		}
		return kind.Client().List(ctx, namespace, selector)
	}
	obj, err := kind.Client().Cached(ctx, namespace, ref.Name)
	if apierrors.IsNotFound(err) {
		obj, err = kind.Client().Get(ctx, namespace, ref.Name)
	}
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return []rest.Object{obj}, err
}

// mayRead keeps a policy's author from reading, through its messages, objects
// that they could not get. For a kind that is not known it demands all kinds.
func (p *Policies) mayRead(c *rest.Call, path *field.Path, paramKind *registration.ParamKind, namespace, name string) field.ErrorList {
	if c.User == nil {
		return nil
	}
	access := &authorizer.AttributesRecord{
		User: c.User, Verb: "get", ResourceRequest: true, APIGroup: "*", APIVersion: "*", Resource: "*", Namespace: namespace, Name: name,
	}
	if paramKind != nil {
		if version, err := schema.ParseGroupVersion(paramKind.APIVersion); err == nil {
			access.APIGroup, access.APIVersion = version.Group, version.Version
		}
		if kind := p.resolve(paramKind); kind != nil {
			access.Resource = kind.Plural
		}
	}
	if decision, _, _ := p.matcher.Authorizer.Authorize(c.Context, access); decision != authorizer.DecisionAllow {
		return field.ErrorList{field.Forbidden(path, fmt.Sprintf("user %q may not get the parameters (%s in group %q)", c.User.GetName(), access.Resource, access.APIGroup))}
	}
	return nil
}
