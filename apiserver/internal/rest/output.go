package rest

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// chunkSize is how much of an answer gathers before it is sent. Only a longer one is compressed.
const chunkSize = 128 << 10

var (
	buffers  = sync.Pool{New: func() any { return new([]byte) }}
	gzippers = sync.Pool{New: func() any {
		zipper, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // fails only for a bad level
		return zipper
	}}
)

func putBuffer(buffer *[]byte, used []byte) {
	if cap(used) <= 4*chunkSize {
		*buffer = used[:0]
		buffers.Put(buffer)
	}
}

// output sends one answer as it is appended to buf, so that a list of any length takes little memory.
type output struct {
	x    *exchange
	code int
	buf  []byte
	// whole holds back an answer that is reformatted at its end.
	whole bool
	sink  io.Writer // nil until the header is sent
}

// respond answers with what render appends.
func (x *exchange) respond(code int, render func(*output) error) error {
	buffer := buffers.Get().(*[]byte)
	media := x.answer.media
	o := &output{x: x, code: code, buf: *buffer, whole: media == runtime.ContentTypeYAML || media == runtime.ContentTypeJSON && x.pretty()}
	defer func() { putBuffer(buffer, o.buf) }()
	err := render(o)
	if err == nil {
		err = o.close()
	}
	if err != nil && o.sink != nil {
		panic(http.ErrAbortHandler) // the client must not take a part for the whole
	}
	return err
}

// spill sends what has gathered, if that is enough.
func (o *output) spill() error {
	if o.whole || len(o.buf) < chunkSize {
		return nil
	}
	return o.send(false)
}

func (o *output) send(last bool) error {
	if o.sink == nil {
		w := o.x.w
		o.sink = w
		w.Header().Set("Content-Type", o.x.answer.media)
		if len(o.buf) >= chunkSize && strings.Contains(o.x.r.Header.Get("Accept-Encoding"), "gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			w.Header().Add("Vary", "Accept-Encoding")
			zipper := gzippers.Get().(*gzip.Writer)
			zipper.Reset(w)
			o.sink = zipper
		} else if last {
			w.Header().Set("Content-Length", strconv.Itoa(len(o.buf)))
		}
		o.x.info.SendWarnings(w.Header())
		w.WriteHeader(o.code)
	}
	_, err := o.sink.Write(o.buf)
	o.buf = o.buf[:0]
	return err
}

func (o *output) close() error {
	if err := o.reformat(); err != nil {
		return err
	}
	if err := o.send(true); err != nil {
		return err
	}
	zipper, zipped := o.sink.(*gzip.Writer)
	if !zipped {
		return nil
	}
	defer gzippers.Put(zipper)
	defer zipper.Reset(nil)
	return zipper.Close()
}

func (o *output) reformat() (err error) {
	switch o.x.answer.media {
	case runtime.ContentTypeYAML:
		o.buf, err = yaml.JSONToYAML(o.buf)
	case runtime.ContentTypeJSON:
		if o.whole {
			var indented bytes.Buffer
			err = json.Indent(&indented, o.buf, "", "  ")
			o.buf = indented.Bytes()
		}
		o.buf = append(o.buf, '\n')
	}
	return err
}
