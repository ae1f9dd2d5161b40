// Package serverconfig reads upstream's configuration files for the apiserver, in any of their versions.
//
// These files decide who gets in, so a field that is unknown or repeated is an error and not a warning.
package serverconfig

import (
	"errors"
	"reflect"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	apiserverinstall "k8s.io/apiserver/pkg/apis/apiserver/install"
	auditinstall "k8s.io/apiserver/pkg/apis/audit/install"
	podsecurity "k8s.io/pod-security-admission/admission/api/scheme"

	"kermo.dev/staging/configfile"
)

var scheme = sync.OnceValue(func() *runtime.Scheme {
	s := runtime.NewScheme()
	apiserverinstall.Install(s)
	auditinstall.Install(s)
	podsecurity.AddToScheme(s)
	return s
})

// Load reads a file into the version-free type T, such as apiserver.EncryptionConfiguration, with its
// defaults filled in.
func Load[T any](path string) (*T, error) {
	doc, err := configfile.ReadOne(path)
	if err != nil {
		return nil, err
	}
	return Decode[T](doc)
}

// Decode is Load for a document that has been read.
func Decode[T any](doc *configfile.Document) (*T, error) {
	kind := reflect.TypeFor[T]().Name()
	if doc.Kind != kind {
		return nil, doc.Problem("kind", "it is %q, and must be %s", doc.Kind, kind)
	}
	gvk := schema.FromAPIVersionAndKind(doc.APIVersion, kind)
	versioned, err := scheme().New(gvk)
	if err != nil || gvk.Version == runtime.APIVersionInternal {
		return nil, doc.Problem("apiVersion", "%q is no known version of %s", doc.APIVersion, kind)
	}
	complaints, err := doc.Decode(versioned)
	if err := errors.Join(append(complaints, err)...); err != nil {
		return nil, err
	}
	scheme().Default(versioned)
	config := new(T)
	if err := scheme().Convert(versioned, config, nil); err != nil {
		return nil, doc.Problem("", "%v", err)
	}
	return config, nil
}
