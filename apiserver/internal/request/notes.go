package request

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// Clients and proxies refuse answers with very large headers.
const (
	maxWarnings      = 100
	maxWarningLength = 1024
)

// notes are what the layers attach to a request on its way.
type notes struct {
	mu          sync.Mutex
	warnings    []string
	annotations map[string]string
	excused     atomic.Int64
}

// Excuse notes time that is not the server's own work, such as a webhook's. The Info may be nil.
func (i *Info) Excuse(d time.Duration) {
	if i != nil {
		i.excused.Add(int64(d))
	}
}

// Excused is the sum of what Excuse was told.
func (i *Info) Excused() time.Duration { return time.Duration(i.excused.Load()) }

// Warn sends text to the client of ctx's request in a Warning header, once however often a
// write is retried.
func Warn(ctx context.Context, text string) {
	info := From(ctx)
	if info == nil || text == "" {
		return
	}
	if len(text) > maxWarningLength {
		text = text[:maxWarningLength]
	}
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
	info.mu.Lock()
	defer info.mu.Unlock()
	if len(info.warnings) < maxWarnings && !slices.Contains(info.warnings, text) {
		info.warnings = append(info.warnings, text)
	}
}

// SendWarnings moves the request's warnings into header.
func (n *notes) SendWarnings(header http.Header) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, text := range n.warnings {
		if value, err := utilnet.NewWarningHeader(299, "-", text); err == nil {
			header.Add("Warning", value)
		}
	}
	n.warnings = nil
}

// Annotate adds an annotation to the audit event of ctx's request.
func Annotate(ctx context.Context, key, value string) {
	info := From(ctx)
	if info == nil {
		return
	}
	info.mu.Lock()
	defer info.mu.Unlock()
	if info.annotations == nil {
		info.annotations = map[string]string{}
	}
	info.annotations[key] = value
}

// Annotations returns a copy of the request's audit annotations.
func (n *notes) Annotations() map[string]string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return maps.Clone(n.annotations)
}
