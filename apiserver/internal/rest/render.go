package rest

import (
	"encoding/json"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"kermo.dev/apiserver/internal/wire"
)

// sendObject answers with an object of the endpoint's kind, or a Status.
func (x *exchange) sendObject(code int, obj runtime.Object) error {
	f := x.endpoint.form
	if status, ok := obj.(*metav1.Status); ok {
		f, x.answer = statusForm, answer{media: x.answer.media}
		if status.Code != 0 {
			code = int(status.Code)
		}
	}
	message, err := f.marshal(obj)
	if err != nil {
		return err
	}
	return x.send(code, f, message)
}

// send answers with one object, as was negotiated.
func (x *exchange) send(code int, f *form, message []byte) error {
	x.claim.Decoded() // the client sets the pace from here on
	return x.respond(code, func(o *output) (err error) {
		if x.answer.table {
			o.buf, err = x.answer.appendTableOf(o.buf, f, message, true)
			return err
		}
		if f, message, err = x.answer.project(f, message); err != nil {
			return err
		}
		if x.answer.media == runtime.ContentTypeProtobuf {
			o.buf = f.envelope.Wrap(o.buf, message)
			return nil
		}
		o.buf, err = f.appendJSON(o.buf, message, false)
		return err
	})
}

// project cuts an object down to its metadata, if only that is wanted.
func (a *answer) project(f *form, message []byte) (*form, []byte, error) {
	if a.partial == nil {
		return f, message, nil
	}
	message, err := f.metadata(message)
	return a.partial, message, err
}

// sendList answers with a list, as was negotiated. It may change messages, the slice.
func (x *exchange) sendList(messages [][]byte, meta metav1.ListMeta) error {
	return x.respond(http.StatusOK, func(o *output) (err error) {
		f := x.endpoint.form
		if x.answer.table {
			return x.answer.writeTable(o, f, messages, meta)
		}
		if partial := x.answer.partial; partial != nil {
			for i := range messages {
				if messages[i], err = f.metadata(messages[i]); err != nil {
					return err
				}
			}
			f = partial
		}
		if x.answer.media == runtime.ContentTypeProtobuf {
			return writeProtobufList(o, f, messages, meta)
		}
		return writeJSONList(o, f, messages, meta, x.answer.partial == nil)
	})
}

func writeProtobufList(o *output, f *form, messages [][]byte, meta metav1.ListMeta) error {
	head, err := meta.Marshal()
	if err != nil {
		return err
	}
	size := wire.PartSize(len(head))
	for _, message := range messages {
		size += wire.PartSize(len(message))
	}
	o.buf = wire.AppendListMeta(wire.NewEnvelope(f.kind.GroupVersion().String(), f.listKind).Begin(o.buf, size), head)
	for _, message := range messages {
		o.buf = wire.AppendItem(o.buf, message)
		if err := o.spill(); err != nil {
			return err
		}
	}
	o.buf = append(o.buf, wire.EnvelopeEnd...)
	return nil
}

func writeJSONList(o *output, f *form, messages [][]byte, meta metav1.ListMeta, bareItems bool) (err error) {
	if o.buf, err = appendListHead(o.buf, f.kind.GroupVersion().String(), f.listKind, meta); err != nil {
		return err
	}
	o.buf = append(o.buf, `,"items":`...)
	return writeJSONArray(o, messages, func(dst, message []byte) ([]byte, error) { return f.appendJSON(dst, message, bareItems) })
}

// appendListHead opens the JSON object of a list or a table.
func appendListHead(dst []byte, apiVersion, kind string, meta metav1.ListMeta) ([]byte, error) {
	encoded, err := json.Marshal(meta)
	dst = append(append(dst, '{'), typeMeta(apiVersion, kind)...)
	return append(append(dst, `,"metadata":`...), encoded...), err
}

// writeJSONArray writes the last member's value of a list or a table, and closes it.
func writeJSONArray(o *output, messages [][]byte, appendItem func(dst, message []byte) ([]byte, error)) (err error) {
	o.buf = append(o.buf, '[')
	for i, message := range messages {
		if i > 0 {
			o.buf = append(o.buf, ',')
		}
		if o.buf, err = appendItem(o.buf, message); err != nil {
			return err
		}
		if err := o.spill(); err != nil {
			return err
		}
	}
	o.buf = append(o.buf, "]}"...)
	return nil
}
