package audit

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"reflect"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	auditapi "k8s.io/apiserver/pkg/apis/audit"

	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/wire"
)

const omittedAnnotation = "audit.k8s.io/truncated"

// addBodies completes the event with the failure's Status, and with the bodies as JSON.
func (rec *record) addBodies() {
	if body := rec.response.body; rec.response.code >= http.StatusBadRequest && body != nil {
		var status metav1.Status
		if json.Unmarshal(body.data, &status) == nil && status.Kind == "Status" {
			status.TypeMeta = metav1.TypeMeta{}
			if holdsCredentials(rec.info) && status.Code != http.StatusForbidden { // it may quote a bad value
				status.Message, status.Details = "", nil
			}
			rec.event.ResponseStatus = &status
		}
	}
	if rec.requestBody == nil {
		return
	}
	sent := rec.requestBody.end()
	defer sent.claim.Release()
	if rec.response.code == http.StatusTooManyRequests && len(sent.data) > budget.FreeBytes {
		sent.data, sent.tooLong = nil, true // converting it would add to the load that it was refused for
	}
	rec.event.RequestObject = rec.asJSON(sent, rec.requestType)
	if rec.Level == auditapi.LevelRequestResponse {
		rec.event.ResponseObject = rec.asJSON(rec.response.body, rec.response.Header().Get("Content-Type"))
	}
}

// asJSON waits as long as it takes for the memory to convert a body. That of a refused request is recorded too, so
// nothing may have checked its cost yet.
func (rec *record) asJSON(body *capturedBody, contentType string) *runtime.Unknown {
	if body == nil || len(body.data) == 0 && !body.tooLong {
		return nil
	}
	data, err := body.data, error(nil)
	if wire.IsEnvelope(data) {
		data, err = rec.fromProtobuf(&body.claim, data)
	} else if strings.Contains(contentType, "yaml") {
		data, _, err = rest.YAMLToJSON(context.Background(), &body.claim, data)
	}
	if err == nil && rec.OmitManagedFields {
		err = body.claim.Decode(context.Background(), budget.UntypedJSON(data), 0)
	}
	if err != nil || !json.Valid(data) {
		request.Annotate(request.With(context.Background(), rec.info), omittedAnnotation, "true")
		return nil
	}
	if data, err = rec.censor(data); err != nil {
		return nil
	}
	return &runtime.Unknown{Raw: data, ContentType: runtime.ContentTypeJSON}
}

// censor drops managed fields if the policy says so, and a Secret that was sent to the wrong path.
func (rec *record) censor(data []byte) ([]byte, error) {
	var kind metav1.TypeMeta
	if json.Unmarshal(data, &kind) == nil && kind == (metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}) {
		return nil, errors.New("a Secret is never recorded")
	}
	if !rec.OmitManagedFields {
		return data, nil
	}
	var content any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&content); err != nil {
		return nil, err
	}
	obj, _ := content.(map[string]any)
	items, _ := obj["items"].([]any)
	for _, item := range append(items, content) {
		each, _ := item.(map[string]any)
		metadata, _ := each["metadata"].(map[string]any)
		delete(metadata, "managedFields")
	}
	return json.Marshal(content)
}

type decodable interface {
	runtime.Object
	Unmarshal([]byte) error
}

func (rec *record) fromProtobuf(claim *budget.Claim, data []byte) ([]byte, error) {
	kind, message, err := wire.Unwrap(data)
	if err != nil {
		return nil, err
	}
	if itemKind, isList := strings.CutSuffix(kind.Kind, "List"); isList {
		if claim.Limited() {
			return nil, errors.New("no request takes a list")
		}
		return rec.listFromProtobuf(kind, itemKind, message)
	}
	obj, err := rec.decode(claim, kind.Kind, message)
	if err != nil {
		return nil, err
	}
	obj.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind())
	return json.Marshal(obj)
}

// listFromProtobuf relies on every list having its metadata in field 1 and its items in field 2.
func (rec *record) listFromProtobuf(kind runtime.TypeMeta, itemKind string, message []byte) ([]byte, error) {
	list := metav1.List{TypeMeta: metav1.TypeMeta{APIVersion: kind.APIVersion, Kind: kind.Kind}, Items: []runtime.RawExtension{}}
	for len(message) > 0 {
		number, _, tagLength := protowire.ConsumeTag(message)
		part, length := protowire.ConsumeBytes(message[max(tagLength, 0):])
		if tagLength < 0 || length < 0 {
			return nil, errors.New("malformed list")
		}
		message = message[tagLength+length:]
		var item runtime.Object
		var err error
		if number == 1 {
			err = list.ListMeta.Unmarshal(part)
		} else if item, err = rec.decode(new(budget.Claim), itemKind, part); err == nil {
			list.Items = append(list.Items, runtime.RawExtension{Object: item})
		}
		if err != nil {
			return nil, err
		}
	}
	return json.Marshal(&list)
}

func (rec *record) decode(claim *budget.Claim, kind string, message []byte) (runtime.Object, error) {
	obj := map[string]decodable{
		"Status": &metav1.Status{}, "DeleteOptions": &metav1.DeleteOptions{}, "PartialObjectMetadata": &metav1.PartialObjectMetadata{},
	}[kind]
	if served := rec.registry.Lookup(rec.info.GroupVersionResource()); served != nil {
		for _, endpoint := range served.Endpoints() {
			if endpoint.Kind.Kind == kind && endpoint.New != nil {
				obj, _ = endpoint.New().(decodable)
			}
		}
	}
	if obj == nil {
		return nil, errors.New("unknown kind")
	}
	cost, err := budget.ModelOf(reflect.TypeOf(obj).Elem()).Protobuf(message)
	if err == nil {
		err = claim.Decode(context.Background(), cost, 0)
	}
	if err != nil {
		return nil, err
	}
	return obj, obj.Unmarshal(message)
}
