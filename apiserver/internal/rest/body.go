package rest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"kermo.dev/apiserver/internal/request"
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
	// A claimed length reserves little: memory follows the bytes that really arrive.
	body := bytes.NewBuffer(make([]byte, 0, min(max(x.r.ContentLength, 0), 64<<10)+bytes.MinRead))
	if _, err := body.ReadFrom(io.LimitReader(x.r.Body, MaxBodyBytes+1)); err != nil {
		return nil, apierrors.NewBadRequest("cannot read the body: " + err.Error())
	}
	if body.Len() > MaxBodyBytes {
		return nil, tooLarge("the body")
	}
	return body.Bytes(), nil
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
		if body, repeated, err = yamlToJSON(body); err != nil {
			return nil, err
		}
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

// yamlToJSON also reports repeated keys, of which the last counts.
func yamlToJSON(data []byte) (converted []byte, repeated []error, err error) {
	if err := CheckAliases(data); err != nil {
		return nil, nil, err
	}
	converted, strictErr := yaml.YAMLToJSONStrict(data)
	if strictErr != nil {
		if converted, err = yaml.YAMLToJSON(data); err != nil {
			return nil, nil, apierrors.NewBadRequest("the body is not valid YAML: " + err.Error())
		}
		repeated = []error{errors.New(strings.Join(strings.Fields(strictErr.Error()), " "))}
	}
	return converted, repeated, nil
}
