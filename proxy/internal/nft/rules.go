package nft

import "context"

// Rules is a table that is given its whole content each time, and sends the kernel the difference.
type Rules struct {
	Table   *Table
	content Part
	current bool
}

// Apply replaces the content.
func (r *Rules) Apply(ctx context.Context, content Part) error {
	r.Table.Remove(r.content)
	r.Table.Add(content)
	err := r.Table.Commit(ctx)
	r.content, r.current = content, err == nil
	return err
}

// Current reports whether the last Apply reached the kernel.
func (r *Rules) Current() bool { return r.current }

// Verify is that of the table, once there is something to compare with.
func (r *Rules) Verify(thorough bool) error {
	if !r.current {
		return nil
	}
	return r.Table.Verify(thorough)
}
