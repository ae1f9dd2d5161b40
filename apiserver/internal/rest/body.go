package rest

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/watchcache"
	"kermo.dev/apiserver/internal/wire"
)

// MaxBodyBytes bounds the body of a request, and what YAML aliases and patches may make of it.
const MaxBodyBytes = 3 << 20

func tooLarge(what string) error {
	return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("%s is over the limit of %d bytes", what, MaxBodyBytes))
}

func (x *exchange) readBody() ([]byte, error) {
	if x.r.ContentLength > MaxBodyBytes {
		return nil, tooLarge("the body")
	}
	longest := MaxBodyBytes + 1
	if x.r.ContentLength >= 0 {
		longest = int(x.r.ContentLength) + 1 // with room to see the end
	}
	// A claimed length reserves little: memory follows the bytes that really arrive.
	body := make([]byte, 0, min(longest, budget.FreeBytes))
	for {
		n, err := x.r.Body.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
		switch {
		case len(body) == longest:
			return nil, tooLarge("the body")
		case errors.Is(err, io.EOF):
			return body, nil
		case err == nil && len(body) == cap(body):
			size := min(2*len(body), longest)
			if err = x.claim.Hold(size); err == nil {
				body = append(make([]byte, 0, size), body...)
			}
		}
		if apierrors.IsTooManyRequests(err) {
			// Many clients read no answer before they have sent everything, and would see only a broken connection.
			x.claim.Release()
			_, _ = io.CopyN(io.Discard, x.r.Body, MaxBodyBytes)
			return nil, err
		} else if err != nil {
			return nil, apierrors.NewBadRequest("cannot read the body: " + err.Error())
		}
	}
}

// afford waits until there is memory to decode a body of that cost, and the stored object that it is about.
func (x *exchange) afford(cost int64) error { return x.claim.Decode(x.ctx, cost, x.storedCost()) }

// storedCost keeps many small changes to a large object from decoding it all at once.
func (x *exchange) storedCost() int64 {
	const small = 16 << 10
	if x.info.Name == "" || !x.kind.Stored() {
		return 0
	}
	entry, _ := x.kind.collection.Peek(watchcache.Key(x.namespace, x.info.Name))
	if entry == nil || len(entry.Wire) < small {
		return 0
	}
	stored := x.kind.collection.kind.form
	if !stored.protobuf {
		return budget.UntypedJSON(entry.Wire)
	}
	cost, _ := stored.model().Protobuf(entry.Wire) // the server encoded it
	return cost
}

// affordEnvelope is afford for a protobuf body.
func (x *exchange) affordEnvelope(model *budget.Model, body []byte) error {
	_, message, err := wire.Unwrap(body)
	var cost int64
	if err == nil {
		cost, err = model.Protobuf(message)
	}
	if err != nil {
		return apierrors.NewBadRequest("cannot read the body: " + err.Error())
	}
	return x.afford(cost)
}

// contentType returns the body's media type without its parameters.
func (x *exchange) contentType() string {
	mediaType, _, _ := strings.Cut(x.r.Header.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(mediaType))
}

func unsupportedMedia(given string, accepted ...string) error {
	return request.Error(http.StatusUnsupportedMediaType, metav1.StatusReasonUnsupportedMediaType,
		"the body of the request was in an unknown format (%s) - accepted media types include: %s", given, strings.Join(accepted, ", "))
}

// readObject reads the body. The function returned decodes it, anew for each attempt at a write.
func (x *exchange) readObject() (func() (Object, error), error) {
	f, mediaType := x.endpoint.form, x.contentType()
	accepted := []string{runtime.ContentTypeJSON, runtime.ContentTypeYAML}
	if f.protobuf {
		accepted = append(accepted, runtime.ContentTypeProtobuf)
	}
	isProtobuf := f.protobuf && mediaType == runtime.ContentTypeProtobuf
	if !isProtobuf && mediaType != "" && mediaType != runtime.ContentTypeJSON && mediaType != runtime.ContentTypeYAML {
		return nil, unsupportedMedia(mediaType, accepted...)
	}
	body, err := x.readBody()
	if err != nil {
		return nil, err
	}
	var repeated []error
	if mediaType == runtime.ContentTypeYAML {
		if body, repeated, err = x.yamlToJSON(body); err != nil {
			return nil, err
		}
	}
	if isProtobuf {
		err = x.affordEnvelope(f.model(), body)
	} else {
		err = x.afford(f.model().JSON(body))
	}
	if err != nil {
		return nil, err
	}
	return func() (obj Object, err error) {
		var strict []error
		if isProtobuf {
			obj, err = f.fromEnvelope(body)
		} else {
			obj, strict, err = f.fromJSON(body)
		}
		if err == nil {
			err = x.accept(obj, append(strict, repeated...))
		}
		if err != nil {
			return nil, apierrors.NewBadRequest(fmt.Sprintf("%s in version %q cannot be handled as a %s: %v", f.kind.Kind, f.kind.Version, f.kind.Kind, err))
		}
		return obj, nil
	}, nil
}

// accept checks the kind of a decoded object, normalizes it, and deals with its unknown and repeated
// fields as the request's fieldValidation says.
func (x *exchange) accept(obj Object, strict []error) error {
	f, given := x.endpoint.form, obj.GetObjectKind().GroupVersionKind()
	// A built-in object may leave both out. An eviction may still say policy/v1beta1.
	if (given.Kind != "" || !f.protobuf) && given.Kind != f.kind.Kind {
		return fmt.Errorf("its kind is %q", given.Kind)
	}
	if version := given.GroupVersion(); (!version.Empty() || !f.protobuf) && version != f.kind.GroupVersion() &&
		(x.info.Subresource != "eviction" || version.Group != f.kind.Group) {
		return fmt.Errorf("its apiVersion is %q, not %q", version, f.kind.GroupVersion())
	}
	unknown, err := f.normalize(obj)
	if err != nil {
		return err
	}
	for _, path := range unknown {
		strict = append(strict, fmt.Errorf("unknown field %q", path))
	}
	switch directive := x.info.Query.Get("fieldValidation"); {
	case len(strict) == 0 || directive == metav1.FieldValidationIgnore:
	case directive == metav1.FieldValidationStrict:
		return runtime.NewStrictDecodingError(strict[:min(len(strict), maxFaults)])
	default:
		for _, fault := range strict {
			request.Warn(x.ctx, fault.Error())
		}
	}
	return nil
}
