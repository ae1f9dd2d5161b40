package core

import "k8s.io/apimachinery/pkg/types"

// Nominated returns the node that is kept for a pod.
func (c *Core) Nominated(uid types.UID) string { return c.pods[uid].Nominated() }

// Waiting reports whether a pod will not be tried again until something helps it.
func (c *Core) Waiting(uid types.UID) bool { return c.pods[uid].stage == waiting }
