package rest

import (
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"time"

	"golang.org/x/net/websocket"
	"k8s.io/apimachinery/pkg/runtime"
)

// eventSink takes whole frames of a watch stream to the client: lines of JSON, or protobuf
// messages that each follow their length.
type eventSink func(frames []byte) error

// overBody sends a watch as the body of the answer.
func (x *exchange) overBody(deadline time.Time) eventSink {
	contentType, control := x.answer.media, http.NewResponseController(x.w)
	if contentType == runtime.ContentTypeProtobuf {
		contentType += ";stream=watch"
	}
	x.w.Header().Set("Content-Type", contentType)
	x.info.SendWarnings(x.w.Header())
	_ = control.SetWriteDeadline(deadline) // every writer of a real connection supports it
	x.w.WriteHeader(http.StatusOK)
	return func(frames []byte) error {
		if _, err := x.w.Write(frames); err != nil {
			return err
		}
		return control.Flush()
	}
}

// overWebSocket sends a watch as one message an event, which is how browsers and some Java clients
// ask for it. It calls gone when the client has closed the socket.
func (x *exchange) overWebSocket(deadline time.Time, gone func(), send func(eventSink)) {
	websocket.Server{
		Handshake: func(config *websocket.Config, _ *http.Request) error {
			// A browser that passes its token as a protocol names a second one, and must hear that back.
			config.Protocol = config.Protocol[:min(len(config.Protocol), 1)]
			return nil
		},
		Handler: func(socket *websocket.Conn) {
			_ = socket.SetDeadline(deadline) // fails only on a closed connection
			go func() {
				_, _ = io.Copy(io.Discard, socket) // answers pings, and ends with the socket
				gone()
			}()
			cut := cutLine
			if x.answer.media == runtime.ContentTypeProtobuf {
				cut, socket.PayloadType = cutCounted, websocket.BinaryFrame
			}
			send(func(frames []byte) (err error) {
				for len(frames) > 0 && err == nil {
					var message []byte
					message, frames = cut(frames)
					_, err = socket.Write(message)
				}
				return err
			})
		},
	}.ServeHTTP(x.w, x.r)
}

func cutLine(frames []byte) (message, rest []byte) {
	end := bytes.Index(frames, []byte("}\n")) + 2
	return frames[:end], frames[end:]
}

func cutCounted(frames []byte) (message, rest []byte) {
	end := 4 + binary.BigEndian.Uint32(frames)
	return frames[4:end], frames[end:]
}
