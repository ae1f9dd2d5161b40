package kube

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
)

// List returns the matching objects, and the list's resourceVersion and continue token.
func (c Client[T]) List(ctx context.Context, options metav1.ListOptions) ([]*T, metav1.ListMeta, error) {
	var items []*T
	list, err := c.Each(ctx, options, func(obj *T) { items = append(items, obj) })
	if err != nil {
		return nil, list, err
	}
	return items, list, nil
}

// Each is List for large results: it hands over each object as it arrives. After an error the
// objects seen so far are only a part of the list.
func (c Client[T]) Each(ctx context.Context, options metav1.ListOptions, visit func(*T)) (list metav1.ListMeta, err error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	resp, err := c.conn.Do(ctx, Request{Method: http.MethodGet, Path: c.collection() + query(options), Accept: c.acceptList})
	if err != nil {
		return list, err
	}
	defer resp.Body.Close()
	if isProtobuf(resp) {
		err = readProtobufList(bufio.NewReader(resp.Body), &list, visit)
	} else {
		err = readJSONList(resp.Body, &list, visit)
	}
	if err != nil {
		return list, fmt.Errorf("reading the list of %s: %w", c.plural, unexpectedEOF(err))
	}
	return list, nil
}

func readProtobufList[T any](r *bufio.Reader, list *metav1.ListMeta, visit func(*T)) error {
	buf, err := readMessage(r, nil, uint64(len(magic)))
	if err != nil {
		return err
	}
	if !bytes.Equal(buf, magic) {
		return errors.New("it is not in Kubernetes' protobuf envelope")
	}
	number, size, err := nextField(r)
	for err == nil && number != 2 { // the envelope's field 2 is the list
		if buf, err = readMessage(r, buf, size); err == nil {
			number, size, err = nextField(r)
		}
	}
	if err != nil {
		return err
	}
	rest := &io.LimitedReader{R: r, N: int64(size)}
	fields := bufio.NewReaderSize(rest, 32<<10)
	for rest.N > 0 || fields.Buffered() > 0 {
		if number, size, err = nextField(fields); err != nil {
			return err
		}
		if buf, err = readMessage(fields, buf, size); err != nil {
			return err
		}
		switch number {
		case 1:
			err = list.Unmarshal(buf)
		case 2:
			obj := new(T)
			if err = unmarshal(buf, obj); err == nil {
				visit(obj)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func readJSONList[T any](r io.Reader, list *metav1.ListMeta, visit func(*T)) error {
	var body struct {
		metav1.TypeMeta
		Metadata *metav1.ListMeta  `json:"metadata"`
		Items    []json.RawMessage `json:"items"`
	}
	body.Metadata = list
	if err := json.NewDecoder(r).Decode(&body); err != nil {
		return err
	}
	for _, item := range body.Items {
		obj := new(T)
		if u, ok := any(obj).(*unstructured.Unstructured); ok {
			// It insists on a kind, which the items of a built-in list leave out.
			if err := decode(item, &u.Object); err != nil {
				return err
			}
			u.SetAPIVersion(body.APIVersion)
			u.SetKind(cmp.Or(u.GetKind(), strings.TrimSuffix(body.Kind, "List")))
		} else if err := decode(item, obj); err != nil {
			return err
		}
		visit(obj)
	}
	return nil
}

// Watch calls handle for each event until the server ends the watch (nil), ctx ends, or handle or
// the server reports an error. Most callers want an Informer instead.
func (c Client[T]) Watch(ctx context.Context, options metav1.ListOptions, handle func(watch.EventType, *T) error) error {
	options.Watch = true
	resp, err := c.conn.Do(ctx, Request{Method: http.MethodGet, Path: c.collection() + query(options), Accept: c.acceptOne})
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	next := jsonEvents(resp.Body)
	if isProtobuf(resp) {
		next = protobufEvents(bufio.NewReaderSize(resp.Body, 16<<10))
	}
	for {
		kind, data, err := next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			if c.conn.failover != nil && ctx.Err() == nil {
				c.conn.doubt(ctx, c.conn.route.Load())
			}
			return fmt.Errorf("watching %s: %w", c.plural, err)
		}
		if kind == watch.Error {
			var status metav1.Status
			if err := decode(data, &status); err != nil {
				return fmt.Errorf("reading an error in the watch of %s: %w", c.plural, err)
			}
			return &apierrors.StatusError{ErrStatus: status}
		}
		obj := new(T)
		if err := decode(data, obj); err != nil {
			return fmt.Errorf("reading an event in the watch of %s: %w", c.plural, err)
		}
		if err := handle(kind, obj); err != nil {
			return err
		}
	}
}

// An eventSource returns the next event and its encoded object, which is valid until the next call.
type eventSource func() (watch.EventType, []byte, error)

func jsonEvents(r io.Reader) eventSource {
	decoder := json.NewDecoder(r)
	return func() (watch.EventType, []byte, error) {
		var event metav1.WatchEvent
		err := decoder.Decode(&event)
		return watch.EventType(event.Type), event.Object.Raw, err
	}
}

func protobufEvents(r io.Reader) eventSource {
	var frame []byte
	var head [4]byte
	return func() (_ watch.EventType, _ []byte, err error) {
		if _, err = io.ReadFull(r, head[:]); err != nil {
			return "", nil, err
		}
		if frame, err = readMessage(r, frame, uint64(binary.BigEndian.Uint32(head[:]))); err != nil {
			return "", nil, err
		}
		kind, kindErr := field(frame, 1)
		extension, extensionErr := field(frame, 2)
		object, objectErr := field(extension, 1)
		return watch.EventType(kind), object, errors.Join(kindErr, extensionErr, objectErr)
	}
}

func isProtobuf(resp *http.Response) bool {
	return strings.HasPrefix(resp.Header.Get("Content-Type"), protobufType)
}

func query(o metav1.ListOptions) string {
	q := url.Values{}
	set := func(name, value, unset string) {
		if value != unset {
			q.Set(name, value)
		}
	}
	set("labelSelector", o.LabelSelector, "")
	set("fieldSelector", o.FieldSelector, "")
	set("resourceVersion", o.ResourceVersion, "")
	set("resourceVersionMatch", string(o.ResourceVersionMatch), "")
	set("continue", o.Continue, "")
	set("limit", strconv.FormatInt(o.Limit, 10), "0")
	set("watch", strconv.FormatBool(o.Watch), "false")
	set("allowWatchBookmarks", strconv.FormatBool(o.AllowWatchBookmarks), "false")
	if o.TimeoutSeconds != nil {
		q.Set("timeoutSeconds", strconv.FormatInt(*o.TimeoutSeconds, 10))
	}
	if o.SendInitialEvents != nil {
		q.Set("sendInitialEvents", strconv.FormatBool(*o.SendInitialEvents))
	}
	if len(q) == 0 {
		return ""
	}
	return "?" + q.Encode()
}
