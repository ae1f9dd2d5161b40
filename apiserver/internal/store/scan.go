package store

import (
	"context"
	"errors"
	"iter"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	scanPageKeys  = 2000
	scanPageBytes = 8 << 20
)

var errNoStream = errors.New("this etcd cannot stream a range")

// Scan yields all keys that begin with prefix, at one revision, which only the last page is sure to carry.
// etcd works on the next page while the caller has one.
func (s *Store) Scan(ctx context.Context, prefix string) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		pages := make(chan Page)
		var err error
		go func() {
			defer close(pages)
			if err = s.scanStream(ctx, prefix, pages); errors.Is(err, errNoStream) {
				err = s.scanPages(ctx, prefix, pages)
			}
		}()
		wanted := true
		for page := range pages {
			if wanted = wanted && yield(page, nil); !wanted {
				cancel()
			}
		}
		if wanted && err != nil {
			yield(Page{}, err)
		}
	}
}

// scanStream needs etcd 3.7.
func (s *Store) scanStream(ctx context.Context, prefix string, pages chan<- Page) error {
	defer func(start time.Time) { observerOf("list", prefix).Observe(time.Since(start).Seconds()) }(time.Now())
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(callTimeout, func() { cancel(context.DeadlineExceeded) })
	defer silence.Stop()

	var page Page
	var size int
	chunks, err := s.client.GetStream(ctx, s.prefix+prefix, clientv3.WithPrefix())
	if err == nil {
		for chunk := range chunks { // to its end, or the client's goroutine would stay
			if err = chunk.Err(); err != nil {
				continue
			}
			silence.Stop()
			for _, kv := range chunk.Kvs {
				page.Records, size = append(page.Records, s.record(kv)), size+len(kv.Value)
			}
			if page.Revision = chunk.GetHeader().GetRevision(); page.Revision > 0 || size >= scanPageBytes || len(page.Records) >= scanPageKeys {
				pages <- page
				page.Records, size = nil, 0
			}
			silence.Reset(callTimeout)
		}
	}
	switch {
	case status.Code(err) == codes.Unimplemented:
		return errNoStream
	case err != nil && ctx.Err() != nil:
		return readError(context.Cause(ctx))
	case err != nil:
		return readError(err)
	case page.Revision == 0:
		return readError(errors.New("the range ended without a revision"))
	}
	return nil
}

// scanPages is slower, since etcd counts all remaining keys for each page.
func (s *Store) scanPages(ctx context.Context, prefix string, pages chan<- Page) error {
	page, err := s.Range(ctx, prefix, "", scanPageKeys, 0)
	for err == nil {
		if pages <- page; page.Remaining == 0 {
			break
		}
		page, err = s.Range(ctx, prefix, page.Records[len(page.Records)-1].Key+"\x00", scanPageKeys, page.Revision)
	}
	return err
}
