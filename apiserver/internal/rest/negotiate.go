package rest

import (
	"fmt"
	"net/http"
	"reflect"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/request"
)

// answer is the form in which the client wants objects.
type answer struct {
	media string
	// partial is set if only metadata is wanted, and for a table, whose version it gives.
	partial *form
	table   bool
	// include is what each row of a table carries.
	include metav1.IncludeObjectPolicy
}

// partialForms are PartialObjectMetadata in each version of its group.
var partialForms = map[string]*form{"v1": partialForm("v1"), "v1beta1": partialForm("v1beta1")}

func partialForm(version string) *form {
	kind := schema.GroupVersionKind{Group: metav1.GroupName, Version: version, Kind: "PartialObjectMetadata"}
	return newForm(kind, reflect.TypeFor[metav1.PartialObjectMetadata]())
}

// negotiate takes the first choice in the Accept header that the endpoint can serve.
func (x *exchange) negotiate() error {
	for _, choice := range request.Accepted(x.r) {
		a, ok := x.answerFor(choice)
		if !ok {
			continue
		}
		if x.answer = a; !a.table {
			return nil
		}
		switch x.answer.include = metav1.IncludeObjectPolicy(x.info.Query.Get("includeObject")); x.answer.include {
		case "", metav1.IncludeNone, metav1.IncludeMetadata, metav1.IncludeObject:
			return nil
		}
		return apierrors.NewBadRequest(fmt.Sprintf("includeObject must be None, Metadata or Object, not %q", x.answer.include))
	}
	return request.Error(http.StatusNotAcceptable, metav1.StatusReasonNotAcceptable,
		"none of the accepted media types (%s) can be served here; application/json can", x.r.Header.Get("Accept"))
}

func (x *exchange) answerFor(choice request.MediaRange) (answer, bool) {
	a, isList := answer{media: choice.Type}, x.info.Verb == "list" || x.info.Verb == "deletecollection"
	if a.media == "*/*" || a.media == "application/*" {
		a.media = runtime.ContentTypeJSON
	}
	if choice.As != "" {
		a.partial, a.table = partialForms[choice.Version], choice.As == "Table"
		wanted := "PartialObjectMetadata"
		if isList {
			wanted += "List"
		}
		if choice.Group != metav1.GroupName || a.partial == nil || !a.table && choice.As != wanted {
			return a, false
		}
	}
	switch a.media {
	case runtime.ContentTypeJSON:
		return a, true
	case runtime.ContentTypeYAML:
		return a, x.info.Verb != "watch"
	case runtime.ContentTypeProtobuf:
		return a, !a.table && (x.endpoint.form.protobuf || a.partial != nil)
	}
	return a, false
}

// pretty reports whether JSON is to be indented, which it is by default for a person's tools.
func (x *exchange) pretty() bool {
	if x.info.Query.Has("pretty") {
		return x.info.Flag("pretty")
	}
	agent := x.r.UserAgent()
	return strings.HasPrefix(agent, "curl") || strings.HasPrefix(agent, "Wget") || strings.HasPrefix(agent, "Mozilla")
}
