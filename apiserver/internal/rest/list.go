package rest

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/store"
	"kermo.dev/apiserver/internal/watchcache"
)

func (x *exchange) list() error {
	entries, meta, err := x.find()
	if err != nil {
		return err
	}
	return x.sendEntries(entries, meta)
}

func (x *exchange) sendEntries(entries []*watchcache.Entry, meta metav1.ListMeta) error {
	messages, err := x.kind.messages(x.ctx, entries)
	if err != nil {
		return err
	}
	return x.sendList(messages, meta)
}

// find returns the page of objects that the request selects.
func (x *exchange) find() ([]*watchcache.Entry, metav1.ListMeta, error) {
	var meta metav1.ListMeta
	o, err := x.listOptions()
	if err != nil {
		return nil, meta, err
	}
	scope := watchcache.Key(x.namespace, "")
	query := watchcache.Query{Filter: o.filter, Revision: o.revision, Limit: int(o.Limit)}
	var token continueToken
	switch {
	case o.Continue != "":
		if o.revision != 0 {
			return nil, meta, apierrors.NewBadRequest("resourceVersion cannot be given with continue, whose token fixes it")
		}
		if token, err = parseContinue(o.Continue); err != nil {
			return nil, meta, err
		}
		if query.Start = scope + token.Start; token.Revision > 0 {
			query.Freshness, query.Revision = watchcache.Exactly, token.Revision
		}
	case o.ResourceVersion == "":
	case o.revision == 0:
		// As upstream's cache does, hand out everything: that is cheaper than pages, for both sides.
		if query.Freshness = watchcache.AtLeast; !x.kind.collection.Uncached {
			query.Limit = 0
		}
	case o.ResourceVersionMatch == metav1.ResourceVersionMatchExact, o.ResourceVersionMatch == "" && o.Limit > 0:
		query.Freshness = watchcache.Exactly
	default:
		query.Freshness = watchcache.AtLeast
	}

	list, err := x.kind.collection.List(x.ctx, query)
	if errors.Is(err, store.ErrCompacted) {
		return nil, meta, compacted(query.Revision, token)
	}
	if err != nil {
		return nil, meta, err
	}
	meta.ResourceVersion = strconv.FormatInt(list.Revision, 10)
	if list.More {
		last := list.Entries[len(list.Entries)-1].Key
		meta.Continue = continueToken{Revision: list.Revision, Start: strings.TrimPrefix(last, scope) + "\x00"}.String()
	}
	if list.Remaining > 0 {
		meta.RemainingItemCount = &list.Remaining
	}
	return list.Entries, meta, nil
}

func compacted(revision int64, token continueToken) error {
	if token.Start == "" {
		return apierrors.NewResourceExpired(fmt.Sprintf("resourceVersion %d is too old: etcd has compacted it", revision))
	}
	err := apierrors.NewResourceExpired("the list has been continued too late for a consistent result. Start it again, " +
		"or go on with the token in this answer, which shows the remaining objects as they are now")
	err.ErrStatus.Continue = continueToken{Revision: -1, Start: token.Start}.String()
	return err
}

// continueToken has upstream's form, so that a list can be continued on either kind of server.
type continueToken struct {
	Version  string `json:"v"`
	Revision int64  `json:"rv"` // negative for the present
	Start    string `json:"start"`
}

const continueVersion = "meta.k8s.io/v1"

func (t continueToken) String() string {
	t.Version = continueVersion
	encoded, _ := json.Marshal(t) // strings and a number always encode
	return base64.RawURLEncoding.EncodeToString(encoded)
}

func parseContinue(text string) (token continueToken, err error) {
	decoded, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(decoded, &token) != nil || token.Version != continueVersion || token.Revision == 0 || token.Start == "" {
		return token, apierrors.NewBadRequest("invalid continue token: it must be metadata.continue of the page before, unchanged")
	}
	token.Start = strings.TrimPrefix(token.Start, "/")
	return token, nil
}
