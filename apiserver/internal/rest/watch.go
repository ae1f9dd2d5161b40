package rest

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/watchcache"
)

const (
	bookmarkPeriod = time.Minute
	// lastWords is how long a client gets to read what is sent when its watch ends.
	lastWords = 5 * time.Second
)

func (x *exchange) watch() error {
	o, err := x.listOptions()
	if err != nil {
		return err
	}
	timeout := x.WatchTimeout + rand.N(x.WatchTimeout+1) // spread, so that clients do not all return at once
	if o.TimeoutSeconds != nil && *o.TimeoutSeconds > 0 {
		timeout = seconds(*o.TimeoutSeconds)
	}
	ctx, cancel := context.WithTimeout(x.ctx, timeout)
	defer cancel()

	initial, after, err := x.initialState(ctx, o)
	if err != nil {
		return err
	}
	if !o.beginsWithState() {
		x.following() // or, while the cache loads, every client would be refused a seat and ask again each second
	}
	stream, err := x.kind.collection.Watch(ctx, o.filter, after)
	if err != nil {
		return err
	}
	defer stream.Stop()

	send := func(to eventSink) {
		out := &events{exchange: x, sink: to}
		err := out.sendInitial(initial, after, o)
		if err == nil {
			err = out.follow(ctx, stream, o.AllowWatchBookmarks)
		}
		if !out.broken && ctx.Err() == nil && !errors.Is(err, watchcache.ErrInterrupted) {
			_ = out.sendObject(watch.Error, statusForm, request.StatusOf(err)) // the watch is over either way
		}
	}
	if deadline := time.Now().Add(timeout + lastWords); wsstream.IsWebSocketRequest(x.r) {
		x.overWebSocket(deadline, cancel, send)
	} else {
		send(x.overBody(deadline))
	}
	return nil
}

// following tells flow control that the watch has no more to do than wait for changes.
func (x *exchange) following() {
	if x.info.Following != nil {
		x.info.Following()
	}
}

// initialState returns the objects that a watch begins with, and the revision that it goes on from.
func (x *exchange) initialState(ctx context.Context, o listOptions) ([]watchcache.Event, int64, error) {
	objects := x.kind.collection
	if !o.beginsWithState() {
		if o.revision != 0 {
			return nil, o.revision, nil
		}
		present, err := objects.Store.Revision(ctx)
		return nil, present, err
	}
	query := watchcache.Query{Filter: o.filter, Revision: o.revision}
	if o.ResourceVersion != "" {
		query.Freshness = watchcache.AtLeast
	}
	list, err := objects.List(ctx, query)
	// Oldest first: a client that resumes from the last of these that it saw then gets the rest.
	slices.SortFunc(list.Entries, func(a, b *watchcache.Entry) int { return cmp.Compare(a.Revision, b.Revision) })
	events := make([]watchcache.Event, len(list.Entries))
	for i, entry := range list.Entries {
		events[i] = watchcache.Event{Type: watch.Added, Entry: entry}
	}
	return events, list.Revision, err
}

// events is the sending side of one watch.
type events struct {
	*exchange
	sink        eventSink
	sentColumns bool
	broken      bool // the client is gone
}

func (out *events) sendInitial(initial []watchcache.Event, revision int64, o listOptions) error {
	if err := out.sendEvents(initial); err != nil {
		return err
	}
	if o.SendInitialEvents != nil && *o.SendInitialEvents && o.AllowWatchBookmarks {
		return out.sendBookmark(revision, map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	}
	return nil
}

// follow sends changes until it has an error to return.
func (out *events) follow(ctx context.Context, stream watchcache.Stream, bookmarks bool) error {
	out.following()
	var tick <-chan time.Time
	var timer *time.Timer
	if bookmarks {
		timer = time.NewTimer(untilBookmark(ctx))
		defer timer.Stop()
		tick = timer.C
	}
	for ctx.Err() == nil {
		batch, complete, err := stream.Next(ctx, tick)
		switch {
		case err != nil:
		case len(batch) > 0:
			err = out.sendEvents(batch)
		default:
			timer.Reset(untilBookmark(ctx))
			err = out.sendBookmark(complete, nil)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// untilBookmark is a minute, or the time until shortly before the watch ends, so that its client
// resumes from a recent revision.
func untilBookmark(ctx context.Context) time.Duration {
	deadline, _ := ctx.Deadline()
	if left := time.Until(deadline) - 2*time.Second; left > 0 {
		return min(left, bookmarkPeriod)
	}
	return bookmarkPeriod
}

// sendEvents holds a buffer only while it writes, so an idle watch costs little memory.
func (out *events) sendEvents(batch []watchcache.Event) error {
	buffer := buffers.Get().(*[]byte)
	buf := *buffer
	defer func() { putBuffer(buffer, buf) }()
	for _, event := range batch {
		message, err := out.kind.message(out.ctx, event.Entry)
		if err == nil {
			buf, err = out.appendEvent(buf, event.Type, out.kind.form, message)
		}
		if err != nil {
			return err
		}
		if len(buf) >= chunkSize {
			if err := out.flush(buf); err != nil {
				return err
			}
			buf = buf[:0]
		}
	}
	return out.flush(buf)
}

func (out *events) sendBookmark(revision int64, annotations map[string]string) error {
	obj := out.kind.New()
	obj.SetResourceVersion(strconv.FormatInt(revision, 10))
	obj.SetAnnotations(annotations)
	return out.sendObject(watch.Bookmark, out.kind.form, obj)
}

func (out *events) sendObject(eventType watch.EventType, f *form, obj runtime.Object) error {
	message, err := f.marshal(obj)
	if err != nil {
		return err
	}
	frame, err := out.appendEvent(nil, eventType, f, message)
	if err != nil {
		return err
	}
	return out.flush(frame)
}

func (out *events) appendEvent(dst []byte, eventType watch.EventType, f *form, message []byte) (_ []byte, err error) {
	a := out.answer
	if f == statusForm {
		a = answer{media: a.media}
	}
	if !a.table {
		if f, message, err = a.project(f, message); err != nil {
			return dst, err
		}
	}
	if a.media == runtime.ContentTypeProtobuf {
		return f.envelope.AppendEvent(dst, string(eventType), message), nil
	}
	dst = append(append(append(dst, `{"type":"`...), eventType...), `","object":`...)
	if a.table {
		dst, err = a.appendTableOf(dst, f, message, !out.sentColumns)
		out.sentColumns = true
	} else {
		dst, err = f.appendJSON(dst, message, false)
	}
	return append(dst, "}\n"...), err
}

func (out *events) flush(frames []byte) error {
	err := out.sink(frames)
	out.broken = err != nil
	return err
}
