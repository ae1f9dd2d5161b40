package place

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

type node struct {
	slot                   int
	exists                 bool
	cordoned               bool
	taints                 []corev1.Taint
	allocatable, requested amounts

	name     string
	labels   map[string]string
	images   map[*image]struct{}
	pods     []*Pod
	nominees []*Pod // pods that wait for room here, which their victims are making

	changed      uint64 // the generation of its last change
	newer, older *node
	specialIn    uint64 // the round in which it was last set apart from its cell
}

type image struct {
	name  string
	size  int64
	nodes int
}

// asObject fills in the fields of a Node that node selectors read.
func (n *node) asObject(into *corev1.Node) *corev1.Node {
	into.Name, into.Labels = n.name, n.labels
	return into
}

// nodeNamed returns a node's record, making one if there is none: pods can be seen before their node.
func (c *Cluster) nodeNamed(name string) *node {
	n := c.nodesByName[name]
	if n != nil {
		return n
	}
	if last := len(c.vacant) - 1; last >= 0 {
		n, c.vacant = c.vacant[last], c.vacant[:last]
	} else {
		n = &node{slot: len(c.nodes)}
		c.nodes = append(c.nodes, n)
	}
	n.name, c.nodesByName[name] = name, n
	return n
}

func (c *Cluster) vacateIfUnused(n *node) {
	if !n.exists && len(n.pods) == 0 && len(n.nominees) == 0 && c.nodesByName[n.name] == n {
		delete(c.nodesByName, n.name)
		c.vacant = append(c.vacant, n)
	}
}

// touch moves a node to the head of the list from which rankings learn what to repair.
func (c *Cluster) touch(n *node) {
	c.generation++
	n.changed = c.generation
	if c.newest == n {
		return
	}
	if n.newer != nil {
		n.newer.older = n.older
	}
	if n.older != nil {
		n.older.newer = n.newer
	}
	if c.newest != nil {
		c.newest.newer = n
	}
	n.newer, n.older, c.newest = nil, c.newest, n
}

// SetNode adds or updates a node.
func (c *Cluster) SetNode(obj *corev1.Node) {
	n := c.nodeNamed(obj.Name)
	allocatable := c.resources.amounts(obj.Status.Allocatable, largest)
	allocatable[scoredCPU], allocatable[scoredMemory] = allocatable[cpu], allocatable[memory]
	moved := !n.exists || !maps.Equal(n.labels, obj.Labels) || !slices.EqualFunc(n.taints, obj.Spec.Taints, sameTaint)
	resized := n.cordoned != obj.Spec.Unschedulable || !slices.Equal(n.allocatable, allocatable)
	n.cordoned, n.allocatable = obj.Spec.Unschedulable, allocatable
	if moved {
		c.relocate(n, true, obj.Labels, obj.Spec.Taints)
	}
	if c.setImages(n, obj.Status.Images) || moved || resized {
		c.touch(n)
	}
	if moved || resized {
		c.record(Change{node: n, topology: moved})
	}
}

// RemoveNode forgets a node. Its pods stay, uncounted, until they are removed or the node returns.
func (c *Cluster) RemoveNode(name string) {
	n := c.nodesByName[name]
	if n == nil || !n.exists {
		return
	}
	c.relocate(n, false, nil, nil)
	c.setImages(n, nil)
	c.touch(n)
	c.record(Change{node: n, topology: true})
	c.vacateIfUnused(n)
}

func sameTaint(a, b corev1.Taint) bool {
	return a.Key == b.Key && a.Value == b.Value && a.Effect == b.Effect
}

// relocate changes what decides a node's domains and scopes, and takes its pods' counts along.
func (c *Cluster) relocate(n *node, exists bool, labels map[string]string, taints []corev1.Taint) {
	if n.exists {
		for _, p := range n.pods {
			p.shape.tally(n, -1)
		}
		for _, s := range c.scopes {
			s.remove(n)
		}
		for _, t := range c.topologies {
			t.remove(n)
		}
		c.nodeCount--
	}
	n.exists, n.labels, n.taints = exists, labels, taints
	if n.exists {
		c.nodeCount++
		for _, t := range c.topologies {
			t.add(n)
		}
		for _, s := range c.scopes {
			s.add(n)
		}
		for _, p := range n.pods {
			p.shape.tally(n, 1)
		}
	}
}

func (c *Cluster) setImages(n *node, reported []corev1.ContainerImage) (changed bool) {
	var images map[*image]struct{}
	for _, r := range reported {
		for _, name := range r.Names {
			if c.images[name] == nil {
				c.images[name] = &image{name: name, size: min(r.SizeBytes, largest)}
			}
			if images == nil {
				images = make(map[*image]struct{}, len(reported))
			}
			images[c.images[name]] = struct{}{}
		}
	}
	if maps.Equal(images, n.images) {
		return false
	}
	for i := range images {
		i.nodes++
	}
	for i := range n.images {
		if i.nodes--; i.nodes == 0 {
			delete(c.images, i.name)
		}
	}
	n.images = images
	return true
}
