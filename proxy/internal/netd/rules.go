package netd

import (
	"context"

	"kermo.dev/proxy/internal/nft"
)

// rules is a table that is given its whole content each time, and sends the kernel the difference.
type rules struct {
	table   *nft.Table
	content nft.Part
	current bool // the kernel has content
}

func (r *rules) apply(ctx context.Context, content nft.Part) error {
	r.table.Remove(r.content)
	r.table.Add(content)
	err := r.table.Commit(ctx)
	r.content, r.current = content, err == nil
	return err
}

func (r *rules) verify(thorough bool) error {
	if !r.current {
		return nil
	}
	return r.table.Verify(thorough)
}
