package local

import (
	"fmt"
	"os"
)

// Down ends the cluster and deletes what it kept in its folder. Other files there stay.
func (c *Cluster) Down() error {
	return c.locked(func() error {
		if err := c.killGroup(""); err != nil {
			return err
		}
		if !c.exists() {
			fmt.Fprintln(c.out, "there is no local cluster in", c.dir)
			return nil
		}
		for _, name := range contents {
			if err := os.RemoveAll(c.path(name)); err != nil {
				return err
			}
		}
		_ = os.Remove(c.dir) // which works only if it is empty
		fmt.Fprintln(c.out, "removed the local cluster in", c.dir)
		return nil
	})
}
