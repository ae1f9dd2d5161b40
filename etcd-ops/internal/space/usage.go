// Package space finds out what fills an etcd database, and wins back what is free.
package space

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"kermo.dev/etcd-ops/internal/cluster"
)

// A Use is what the present objects of one type take, without their history.
type Use struct {
	Type    string `json:"type"`
	Objects int    `json:"objects"`
	Bytes   int64  `json:"bytes"`
}

// Usage reads all keys from one member, and returns the types with the largest first.
func Usage(ctx context.Context, from *cluster.Member) ([]Use, error) {
	const pageBytes, mostKeys = 8 << 20, 1000
	uses := map[string]Use{}
	request := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Limit: 16, Serializable: true}
	for more := true; more; {
		page, err := cluster.AskWithin(ctx, time.Minute, from.Conn.Range, request)
		if err != nil {
			return nil, fmt.Errorf("reading the keys of %s: %w", from, err)
		}
		total := int64(1)
		for _, kv := range page.Kvs {
			name, size := typeOf(string(kv.Key)), int64(len(kv.Key)+len(kv.Value))
			uses[name] = Use{name, uses[name].Objects + 1, uses[name].Bytes + size}
			total += size
			request.Key = append(kv.Key, 0)
		}
		more, request.Limit = page.More, max(1, min(request.Limit*pageBytes/total, 2*request.Limit, mostKeys))
	}
	return slices.SortedFunc(maps.Values(uses), func(a, b Use) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Type, b.Type))
	}), nil
}

// typeOf names a key's resource as kubectl does. Any other key counts under its first part.
func typeOf(key string) string {
	path, registered := strings.CutPrefix(key, "/registry/")
	first, rest, nested := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	second, _, _ := strings.Cut(rest, "/")
	switch {
	case !registered && nested:
		return "(other) " + first
	case !registered:
		return "(other)"
	case strings.Contains(first, "."): // an API group
		return second + "." + first
	case first == "services" && second == "endpoints":
		return second
	}
	return cmp.Or(oldNames[first], first)
}

var oldNames = map[string]string{"minions": "nodes", "controllers": "replicationcontrollers", "ingress": "ingresses"}

// Size spells a number of bytes for people.
func Size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
